/* Calls that set a file's length or take blocks for it. */
#include "base/hooks.h"
#include "core/hold.h"
#include "shm/lift.h"
#include "write/remote.h"
#include "write/transfer.h"

#define KEEP_SIZE 1

struct sizing {
    const char *call;
    int (*attempt)(const struct sizing *sizing); /* returns an errno, or 0 */
    function real;
    int fd;
    int mode;
    off_t offset;
    off_t length;
    bool takes_blocks;
};

static int attempt_ftruncate(const struct sizing *sizing)
{
    return ((int (*)(int, off_t))sizing->real)(sizing->fd, sizing->length) == 0 ? 0 : errno;
}

static int attempt_fallocate(const struct sizing *sizing)
{
    int (*real)(int, int, off_t, off_t) = (__typeof__(real))sizing->real;
    return real(sizing->fd, sizing->mode, sizing->offset, sizing->length) == 0 ? 0 : errno;
}

static int attempt_posix_fallocate(const struct sizing *sizing)
{
    return ((int (*)(int, off_t, off_t))sizing->real)(sizing->fd, sizing->offset, sizing->length);
}

static int attempt_on(const struct sizing *sizing, struct hold *hold, enum file_kind kind, struct file_stat *file_stat)
{
    off_t end;
    bool grows = !(sizing->mode & ~KEEP_SIZE) && !__builtin_add_overflow(sizing->offset, sizing->length, &end);
    hold->is_own_error = false;
    if (kind == KIND_SHM && grows) {
        bool is_valid = sizing->offset >= 0 && sizing->length > 0;
        if (sizing->takes_blocks && is_valid && end <= file_stat->size && has_its_pages(sizing->fd, file_stat)) {
            return 0; /* torch asks for them too, and tmpfs would clear them all: a tenth of a loader's speed */
        }
        prepare_segment(sizing->fd, file_stat, end, sizing->takes_blocks);
    } else if (is_remote(kind)) {
        int flushed = flush_if_short(sizing->fd, kind, file_stat->device, hold->need_bytes, hold->connection != NULL);
        if (flushed < 0) {
            return errno;
        }
        hold->is_own_error = flushed || file_stat->size == 0;
    }
    return sizing->attempt(sizing);
}

static int attempt_once(const struct sizing *sizing, struct hold *hold)
{
    struct file_stat file_stat;
    int64_t ticket;
    enum file_kind kind = admit_write(sizing->fd, look_up_kind, &file_stat, &ticket);
    int error = attempt_on(sizing, hold, kind, &file_stat);
    end_write(ticket);
    return error;
}

static int guard_sizing(struct sizing sizing)
{
    int saved = errno;
    struct hold hold = HOLD_ON_FD(sizing.call, sizing.fd);
    hold.need_bytes = sizing.takes_blocks && sizing.length > 0 ? sizing.length : 0;
    int error;
    while ((error = attempt_once(&sizing, &hold))) {
        bool was_lifted = error == ENOSPC && lift_full_file(sizing.fd, hold.need_bytes);
        if (!was_lifted && !hold_again(&hold, error)) {
            break;
        }
    }
    hold_end(&hold);
    errno = saved;
    return error;
}

static int through_errno(int error)
{
    errno = error ? error : errno;
    return error ? -1 : 0;
}

#define SIZINGS(suffix)                                                                                                \
    HOOK(int, ftruncate##suffix, (int fd, off_t length))                                                               \
    {                                                                                                                  \
        function real = (function)REAL(ftruncate##suffix);                                                             \
        return through_errno(                                                                                          \
            guard_sizing((struct sizing){"ftruncate", attempt_ftruncate, real, fd, 0, 0, length, false}));             \
    }                                                                                                                  \
    HOOK(int, fallocate##suffix, (int fd, int mode, off_t offset, off_t length))                                       \
    {                                                                                                                  \
        function real = (function)REAL(fallocate##suffix);                                                             \
        struct sizing sizing = {"fallocate", attempt_fallocate, real, fd, mode, offset, length, true};                 \
        return through_errno(guard_sizing(sizing));                                                                    \
    }                                                                                                                  \
    HOOK(int, posix_fallocate##suffix, (int fd, off_t offset, off_t length))                                           \
    {                                                                                                                  \
        function real = (function)REAL(posix_fallocate##suffix);                                                       \
        return guard_sizing((struct sizing){"fallocate", attempt_posix_fallocate, real, fd, 0, offset, length, true}); \
    }                                                                                                                  \
    HOOK(int, truncate##suffix, (const char *path, off_t length))                                                      \
    {                                                                                                                  \
        int result;                                                                                                    \
        RETRY_ON_NAME(result, "truncate", AT_FDCWD, path, REAL(truncate##suffix)(path, length));                       \
        return result;                                                                                                 \
    }

SIZINGS()
SIZINGS(64)
