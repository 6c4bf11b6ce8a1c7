/* What kind of file each descriptor is. Only a hint that picks the fast path: descriptors also change in ways that
 * we do not see, so whatever matters for safety is looked up again when a call fails. */
#ifndef ELBOWROOM_DESCRIPTORS_H
#define ELBOWROOM_DESCRIPTORS_H

#include "base/sys.h"
#include "protocol.h"

#define KNOWN_DESCRIPTORS (1 << 16)
#define TMPFS_MAGIC 0x01021994

enum file_kind {
    KIND_UNKNOWN,
    KIND_OTHER, /* pipes, sockets, devices, /proc and /sys: never held */
    KIND_LOCAL,
    KIND_NETWORK,
    KIND_FUSE,
    KIND_SHM,
    KIND_LIFTED,
};

extern uint8_t descriptor_kinds[KNOWN_DESCRIPTORS];

static inline enum file_kind hinted_kind(int fd)
{
    return (unsigned)fd < KNOWN_DESCRIPTORS ? __atomic_load_n(&descriptor_kinds[fd], __ATOMIC_RELAXED) : KIND_UNKNOWN;
}

static inline void hint_kind(int fd, enum file_kind kind)
{
    if (hinted_kind(fd) != kind && (unsigned)fd < KNOWN_DESCRIPTORS) {
        __atomic_store_n(&descriptor_kinds[fd], (uint8_t)kind, __ATOMIC_RELAXED);
    }
}

static inline bool is_remote(enum file_kind kind)
{
    return kind == KIND_NETWORK || kind == KIND_FUSE;
}

static inline bool is_shm_device(struct shared_state *page, uint64_t device)
{
    return page && device == (uint64_t)LOAD(page->shm.device);
}

enum file_kind kind_of_filesystem(int fd, uint64_t device);       /* always asks the kernel */
enum file_kind look_up_kind(int fd, struct file_stat *file_stat); /* also sets the hint */
enum file_kind kind_of(int fd, struct file_stat *file_stat);      /* no file_stat for KIND_LOCAL and KIND_OTHER */
void forget_descriptors(void);

#endif
