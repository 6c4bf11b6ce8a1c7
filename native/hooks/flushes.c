/* fsync, msync and close. Their errors are recorded and never retried: the kernel drops the data that it could not
 * write, so a second fsync succeeds with that data lost. */
#include <stdio.h>
#include <sys/mman.h>

#include "base/hooks.h"
#include "core/descriptors.h"
#include "core/hold.h"
#include "core/maps.h"
#include "shm/own_tensors.h"

static int after_sync(const char *call, int fd, int result)
{
    if (result != 0 && is_room_error(errno)) {
        report_final_error(describe_fd(call, fd), errno);
    }
    return result;
}

HOOK(int, fsync, (int fd))
{
    return after_sync("fsync", fd, REAL(fsync)(fd));
}

HOOK(int, fdatasync, (int fd))
{
    return after_sync("fdatasync", fd, REAL(fdatasync)(fd));
}

HOOK(int, sync_file_range, (int fd, off_t offset, off_t bytes, unsigned flags))
{
    return after_sync("fsync", fd, REAL(sync_file_range)(fd, offset, bytes, flags));
}

static SLOW_PATH void report_lost_pages(void *address, int error)
{
    struct mapping mapping;
    char *buffer = take_scratch(MAPS_LINE_BYTES);
    if (!buffer) {
        return;
    }
    /* O_PATH, since to close any other descriptor would drop the job's POSIX locks on the file. */
    int fd = find_mapping((uintptr_t)address, buffer, &mapping)
                 ? sys_open(AT_FDCWD, mapping.path, O_PATH | O_CLOEXEC, 0)
                 : -1;
    free_scratch(buffer, MAPS_LINE_BYTES);
    if (fd >= 0) {
        report_final_error(describe_fd("msync", fd), error);
        sys_close(fd);
    }
}

HOOK(int, msync, (void *address, size_t bytes, int flags))
{
    int result = REAL(msync)(address, bytes, flags);
    int error = errno;
    if (result != 0 && is_room_error(error) && guard_page()) {
        report_lost_pages(address, error);
        errno = error;
    }
    return result;
}

HOOK(int, close, (int fd))
{
    if (!IS_RESOLVED(close)) {
        return (int)syscall(SYS_close, fd);
    }
    before_closing(fd);
    struct connection *closing = is_remote(hinted_kind(fd)) ? describe_fd("close", fd) : NULL;
    hint_kind(fd, KIND_UNKNOWN);
    int result = REAL(close)(fd);
    report_final_error(closing, result == 0 ? 0 : errno);
    return result;
}

HOOK(int, fclose, (FILE * stream))
{
    int fd = stream ? stream->_fileno : -1;
    struct connection *closing = is_remote(hinted_kind(fd)) ? describe_fd("close", fd) : NULL;
    int result = REAL(fclose)(stream);
    hint_kind(fd, KIND_UNKNOWN);
    report_final_error(closing, result == 0 ? 0 : errno);
    return result;
}
