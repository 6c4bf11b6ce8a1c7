/* shm_open and shm_unlink, and _exit, which settles what becomes of the segments that a process made. */
#include "base/hooks.h"
#include "core/descriptors.h"
#include "core/link.h"
#include "core/rlimits.h"
#include "hooks/stand_ins.h"
#include "shm/lift.h"
#include "shm/lifted_links.h"
#include "shm/segments.h"

HOOK(int, shm_open, (const char *name, int flags, mode_t mode))
{
    char path[SHM_PATH_BYTES];
    if (!LOAD(attached_page) || !shm_path("", name, path)) {
        return REAL(shm_open)(name, flags, mode);
    }
    int saved = errno;
    int fd;
    bool is_new;
    do {
        is_new = flags & O_CREAT && (flags & O_EXCL || !name_exists(AT_FDCWD, path));
        RETRY_PAST_FILE_LIMIT((fd = REAL(shm_open)(name, flags, mode)) < 0);
    } while (fd < 0 && clear_stale_link(AT_FDCWD, path, flags));
    struct file_stat file_stat;
    if (stat_of_fd(fd, &file_stat) && file_stat.links == 0 &&
        !is_new) { /* it may have been lifted while we opened it */
        int lifted = open_stand_in(path, flags | O_CLOEXEC);
        sys_close(lifted < 0 ? -1 : fd);
        fd = lifted < 0 ? fd : lifted;
    } else if (fd < 0 && errno == ELOOP) {
        fd = open_stand_in(path, flags | O_CLOEXEC);
    } else if (fd >= 0 && is_new) {
        note_segment(path, &file_stat);
    }
    if (fd >= 0) {
        hint_kind(fd, KIND_UNKNOWN);
        /* Nobody opens a tensor before it has its size, which decides where it goes. */
        if (is_new && (flags & O_ACCMODE) == O_RDWR && !is_newest_tensor(&file_stat)) {
            lift_at_birth(fd);
        }
        errno = saved;
    }
    return fd;
}

HOOK(int, shm_unlink, (const char *name))
{
    return unlink_segment(REAL(shm_unlink), "", name);
}

HOOK(void, _exit, (int status))
{
    note_exit(status, NULL);
    REAL(_exit)(status);
}
