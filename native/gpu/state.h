/* What the GPU library shares with injob/gpu_library.py, which makes the decisions and mirrors this. */
#ifndef ELBOWROOM_GPU_STATE_H
#define ELBOWROOM_GPU_STATE_H

#include <stdint.h>

#define MIB ((uint64_t)1 << 20)
#define BOARD_WORDS 512 /* the first is the host RAM that the job may have; each other is what one process has */

enum refusal {
    REFUSED_NOTHING,
    REFUSED_NOT_ALLOWED,
    REFUSED_WORKSPACE,
    REFUSED_OVER_SHARE,
    REFUSED_BY_DRIVER
};

struct gpu_state {
    /* Set by Python. */
    int64_t may_rescue;
    int64_t is_benchmarking; /* cudnn.benchmark */
    /* Set here, and reset by Python. */
    int64_t is_short; /* since a rescue: new memory is made of pieces, and leaves some of the card free */
    int64_t peak_host_bytes;
    int64_t refusal; /* why torch's last try was last left to fail */
    /* Set here. */
    int64_t rescues;
    int64_t device; /* of the last rescue */
    int64_t host_bytes;
    int64_t refused_workspaces;
    int64_t cannot_move; /* the driver maps no host RAM into a range of the card's */
};

extern struct gpu_state state;

#endif
