/* Network and FUSE mounts accept a write and fail later, so an error may be an earlier write's, and to retry would
 * leave a hole behind a success. Once room is short, each write is flushed before and after, which pins an error on
 * the write that caused it. */
#ifndef ELBOWROOM_REMOTE_H
#define ELBOWROOM_REMOTE_H

#include "core/descriptors.h"
#include "write/attempt.h"

ssize_t attempt_remote(const struct transfer *transfer, size_t done, enum file_kind kind, uint64_t device, bool is_held,
                       bool *is_own_error);

/* Before a call that sizes the file: 1 if no earlier write can fail any more, 0 if that is not known, and -1 with
 * errno if one just has. */
int flush_if_short(int fd, enum file_kind kind, uint64_t device, int64_t bytes, bool is_held);

#endif
