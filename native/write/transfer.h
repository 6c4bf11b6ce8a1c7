/* The one loop behind every call that puts bytes in a file. */
#ifndef ELBOWROOM_TRANSFER_H
#define ELBOWROOM_TRANSFER_H

#include "core/descriptors.h"
#include "core/link.h"
#include "core/move.h"
#include "write/attempt.h"
#include "write/early_hold.h"

#define NOT_TRIED (-2)

/* Whether to make the call straight away, and come to finish_transfer only if it falls short. */
static inline bool takes_fast_path(int fd)
{
    enum file_kind kind = hinted_kind(fd);
    if (is_anything_frozen()) {
        return false;
    }
    if (kind != KIND_LOCAL) {
        return kind == KIND_OTHER;
    }
    struct shared_state *page = guard_page();
    return !must_count_writes(page) && !must_spare_room(page);
}

/* Waits until the file may be written to, and returns its kind. The caller hands `ticket` to end_write. */
enum file_kind admit_write(int fd, enum file_kind (*find_kind)(int, struct file_stat *), struct file_stat *file_stat,
                           int64_t *ticket);

/* `first` is what a first attempt returned, or NOT_TRIED. */
ssize_t finish_transfer(const struct transfer *transfer, ssize_t first, int errno_before);

bool rewind_output(const struct transfer *transfer, size_t count);
ssize_t attempt_write(const struct transfer *transfer, size_t done);

#endif
