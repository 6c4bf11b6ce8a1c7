#include "write/transfer.h"

#include <sys/resource.h>

#include "core/hold.h"
#include "shm/lift.h"
#include "write/remote.h"

ssize_t attempt_write(const struct transfer *transfer, size_t done)
{
    ssize_t (*real)(int, const void *, size_t) = (__typeof__(real))transfer->real;
    return real(transfer->fd, done ? (const char *)transfer->data + done : transfer->data, transfer->bytes - done);
}

bool rewind_output(const struct transfer *transfer, size_t count)
{
    if (sys_fcntl(transfer->fd, F_GETFL, 0) & O_APPEND) {
        return false; /* a second try would go after the hole, not into it */
    }
    return transfer->offset != AT_FILE_POSITION || lseek(transfer->fd, -(off_t)count, SEEK_CUR) >= 0;
}

/* A write that a filling disk cuts short would have been whole on a roomy one, and not every caller checks. */
static bool should_finish(const struct transfer *transfer, const struct hold *hold, enum file_kind tried_on)
{
    struct file_stat file_stat = {0};
    struct rlimit limit;
    if (transfer->may_be_short || !acting_page()) {
        return false;
    }
    enum file_kind kind = look_up_kind(transfer->fd, &file_stat);
    /* Without a flush, the short count may be all that the job ever hears of lost data. */
    if ((kind == KIND_OTHER && tried_on != KIND_SHM) || (is_remote(kind) && !hold->is_own_error)) {
        return false;
    }
    /* At `ulimit -f`, one more write would raise SIGXFSZ. */
    return getrlimit(RLIMIT_FSIZE, &limit) != 0 || (uint64_t)file_stat.size < limit.rlim_cur;
}

enum file_kind admit_write(int fd, enum file_kind (*find_kind)(int, struct file_stat *), struct file_stat *file_stat,
                           int64_t *ticket)
{
    enum file_kind kind;
    *ticket = NO_TICKET;
    do {
        wait_while_frozen(fd);
        kind = acting_page() ? find_kind(fd, file_stat) : KIND_OTHER;
    } while ((kind == KIND_LOCAL || is_remote(kind)) && !begin_write(ticket));
    return kind;
}

static ssize_t attempt_in_memory(const struct transfer *transfer, size_t done, enum file_kind kind,
                                 struct file_stat *file_stat)
{
    off_t offset = transfer->offset == AT_FILE_POSITION ? lseek(transfer->fd, 0, SEEK_CUR) : transfer->offset;
    size_t bytes = transfer->may_be_short ? 0 : transfer->bytes - done;
    if (!prepare_shm_write(transfer->fd, kind, file_stat, offset, bytes)) {
        errno = ENOSPC;
        return -1;
    }
    if (kind == KIND_LIFTED) {
        return transfer->attempt(transfer, done);
    }
    begin_shm_write();
    ssize_t count = transfer->attempt(transfer, done);
    end_shm_write();
    return count;
}

static ssize_t attempt_once(const struct transfer *transfer, size_t done, struct hold *hold, enum file_kind *tried_on)
{
    struct file_stat file_stat;
    int64_t ticket;
    enum file_kind kind = *tried_on = admit_write(transfer->fd, kind_of, &file_stat, &ticket);
    hold->is_own_error = false;
    ssize_t count;
    if (kind == KIND_SHM || kind == KIND_LIFTED) {
        count = attempt_in_memory(transfer, done, kind, &file_stat);
    } else if (is_remote(kind)) {
        count = attempt_remote(transfer, done, kind, file_stat.device, hold->connection != NULL, &hold->is_own_error);
    } else {
        count = transfer->attempt(transfer, done);
    }
    end_write(ticket);
    return count;
}

/* Another thread may have lifted the file since this one's write failed. */
static bool finds_room_elsewhere(int fd, int64_t need_bytes, enum file_kind tried_on)
{
    struct file_stat file_stat;
    return lift_full_file(fd, need_bytes) || (tried_on == KIND_SHM && kind_of(fd, &file_stat) != KIND_SHM);
}

static bool is_another_disk_with_room(const char *path, const struct file_stat *full)
{
    int folder =
        syscall(SYS_faccessat, AT_FDCWD, path, W_OK) == 0 ? sys_open(AT_FDCWD, path, O_PATH | O_CLOEXEC, 0) : -1;
    if (folder < 0) {
        return false;
    }
    struct file_stat file_stat;
    bool has_room =
        stat_of_fd(folder, &file_stat) && file_stat.device != full->device && free_bytes_of_fd(folder) > 1 << 20;
    sys_close(folder);
    return has_room;
}

/* Python's tempfile picks its folder by writing "blat" in each until that works: $TMPDIR, /tmp, /var/tmp, and last the
 * working folder. It needs no hold while another of them has room. */
static SLOW_PATH bool is_dispensable_probe(const struct transfer *transfer)
{
    struct file_stat file;
    bool is_short_write = transfer->attempt == attempt_write && transfer->bytes == 4 && is_readable(transfer->data, 4);
    if (!is_short_write || memcmp(transfer->data, "blat", 4) || !stat_of_fd(transfer->fd, &file) || file.size > 0) {
        return false;
    }
    return is_another_disk_with_room("/tmp", &file) || is_another_disk_with_room("/var/tmp", &file) ||
           is_another_disk_with_room(".", &file);
}

/* After an attempt has failed with `error`: whether to make another, because room was found or waited for. */
static bool try_again(const struct transfer *transfer, size_t done, int error, struct hold *hold,
                      enum file_kind tried_on)
{
    /* sendfile is asked for gigabytes, whatever the source holds. */
    hold->need_bytes = transfer->may_be_short ? 1 : (int64_t)(transfer->bytes - done);
    hold->offset = transfer->offset < 0 ? AT_FILE_POSITION : (off_t)((size_t)transfer->offset + done);
    if (error == ENOSPC && finds_room_elsewhere(transfer->fd, hold->need_bytes, tried_on)) {
        return true;
    }
    if (is_room_error(error) && is_dispensable_probe(transfer)) {
        return false;
    }
    return hold_again(hold, error);
}

/* Whether the caller would meet this error itself, if it were given a short count and tried the rest. */
static bool would_recur(const struct hold *hold, int error)
{
    return !hold->was_late && (error == EINTR || error == EFAULT || is_room_error(error));
}

ssize_t finish_transfer(const struct transfer *transfer, ssize_t first, int errno_before)
{
    struct hold hold = HOLD_ON_FD(transfer->call, transfer->fd);
    hold.is_write = true;
    enum file_kind tried_on = KIND_UNKNOWN;
    ssize_t count = first;
    if (first == NOT_TRIED) {
        if (must_spare_room(guard_page())) {
            wait_if_it_cannot_fit(transfer, &hold);
        }
        count = attempt_once(transfer, 0, &hold, &tried_on);
    }
    size_t done = 0;
    int error;
    for (;; count = attempt_once(transfer, done, &hold, &tried_on)) {
        error = errno;
        if (count >= 0) {
            done += (size_t)count;
            hold_end(&hold);
        }
        bool goes_on = count < 0 ? try_again(transfer, done, error, &hold, tried_on)
                                 : count > 0 && done < transfer->bytes && should_finish(transfer, &hold, tried_on);
        if (!goes_on) {
            break;
        }
    }
    hold_end(&hold);
    if (count < 0 && (done == 0 || !would_recur(&hold, error))) {
        errno = error;
        return -1;
    }
    errno = errno_before;
    return (ssize_t)done;
}
