/* Calls that make, move or remove names. */
#include "base/hooks.h"
#include "core/descriptors.h"
#include "core/events.h"
#include "core/hold.h"
#include "core/pruned.h"
#include "hooks/stand_ins.h"
#include "shm/lifted_links.h"

#define EXCHANGE_FLAG 2
#if !defined(SYS_renameat2) && defined(__x86_64__)
#define SYS_renameat2 316
#elif !defined(SYS_renameat2) && defined(__aarch64__)
#define SYS_renameat2 276
#endif

static int made(int result, enum event_kind kind, int folder, const char *path, const char *text)
{
    if (result == 0 && guard_page()) {
        watch_name(path);
        report_name(kind, 0, folder, path, text);
    }
    return result;
}

HOOK(int, mkdir, (const char *path, mode_t mode))
{
    int result;
    RETRY_ON_NAME(result, "mkdir", AT_FDCWD, path, REAL(mkdir)(path, mode));
    return made(result, EVENT_MKDIR, AT_FDCWD, path, "");
}

HOOK(int, mkdirat, (int folder, const char *path, mode_t mode))
{
    int result;
    RETRY_ON_NAME(result, "mkdir", folder, path, REAL(mkdirat)(folder, path, mode));
    return made(result, EVENT_MKDIR, folder, path, "");
}

HOOK(int, mkfifo, (const char *path, mode_t mode))
{
    int result;
    RETRY_ON_NAME(result, "mkfifo", AT_FDCWD, path, REAL(mkfifo)(path, mode));
    return result;
}

HOOK(int, symlink, (const char *text, const char *path))
{
    int result;
    RETRY_ON_NAME(result, "symlink", AT_FDCWD, path, REAL(symlink)(text, path));
    return made(result, EVENT_SYMLINK, AT_FDCWD, path, text);
}

HOOK(int, symlinkat, (const char *text, int folder, const char *path))
{
    int result;
    RETRY_ON_NAME(result, "symlink", folder, path, REAL(symlinkat)(text, folder, path));
    return made(result, EVENT_SYMLINK, folder, path, text);
}

static int linked(int result, int from_folder, const char *from, int to_folder, const char *to)
{
    if (result == 0 && is_watched(from)) {
        report_pair(EVENT_LINK, 0, from_folder, from, to_folder, to);
    }
    return result;
}

HOOK(int, link, (const char *from, const char *to))
{
    int result;
    RETRY_ON_NAME(result, "link", AT_FDCWD, to, REAL(link)(from, to));
    return linked(result, AT_FDCWD, from, AT_FDCWD, to);
}

HOOK(int, linkat, (int from_folder, const char *from, int to_folder, const char *to, int flags))
{
    /* The data is on another filesystem, so it is the stand-in that gets a second name. */
    PATH_BUFFER(stand_in);
    if (flags & AT_SYMLINK_FOLLOW && find_stand_in(from_folder, from, stand_in)) {
        from = stand_in;
        flags &= ~AT_SYMLINK_FOLLOW;
    }
    int result;
    RETRY_ON_NAME(result, "link", to_folder, to, REAL(linkat)(from_folder, from, to_folder, to, flags));
    return linked(result, from_folder, from, to_folder, to);
}

/* What can be known only while the name is still there. */
struct removal {
    int lifted_slot;
    int event_flags;
};

static int twin_flag(const struct file_stat *link)
{
    return link->links > 1 ? EVENT_TWIN : 0;
}

static struct removal before_rename(int folder, const char *to, unsigned rename_flags)
{
    wait_out_pause();
    int saved = errno;
    struct file_stat file_stat;
    int flags = rename_flags & EXCHANGE_FLAG ? EVENT_EXCHANGE : 0;
    int slot = -1;
    if (guard_page() && stat_of_name(folder, to, &file_stat)) {
        flags |= S_ISLNK(file_stat.mode) ? twin_flag(&file_stat) : EVENT_OVER_NO_LINK;
        slot = S_ISLNK(file_stat.mode) && !(flags & EVENT_EXCHANGE) ? lifted_slot(folder, to) : -1;
    } else if (errno == ENOENT) {
        flags |= EVENT_NEW_NAME;
    }
    errno = saved;
    return (struct removal){slot, flags};
}

static int renamed(int result, struct removal replaced, int from_folder, const char *from, int to_folder,
                   const char *to)
{
    if (result == 0 && guard_page()) {
        int saved = errno;
        struct file_stat file_stat;
        int flags = replaced.event_flags;
        /* It is still there if it was renamed to itself. */
        if (replaced.lifted_slot >= 0 && lifted_slot(to_folder, to) != replaced.lifted_slot) {
            release_lifted(replaced.lifted_slot);
        }
        if (stat_of_name(to_folder, to, &file_stat)) {
            flags |= (S_ISDIR(file_stat.mode) ? EVENT_FOLDER : 0) | (S_ISLNK(file_stat.mode) ? 0 : EVENT_NO_LINK);
        }
        report_pair(EVENT_RENAME, flags, from_folder, from, to_folder, to);
        errno = saved;
    }
    return result;
}

HOOK(int, rename, (const char *from, const char *to))
{
    int result;
    struct removal replaced = before_rename(AT_FDCWD, to, 0);
    RETRY_ON_NAME(result, "rename", AT_FDCWD, to, REAL(rename)(from, to));
    return renamed(result, replaced, AT_FDCWD, from, AT_FDCWD, to);
}

HOOK(int, renameat, (int from_folder, const char *from, int to_folder, const char *to))
{
    int result;
    struct removal replaced = before_rename(to_folder, to, 0);
    RETRY_ON_NAME(result, "rename", to_folder, to, REAL(renameat)(from_folder, from, to_folder, to));
    return renamed(result, replaced, from_folder, from, to_folder, to);
}

static int sys_renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned how)
{
    return (int)syscall(SYS_renameat2, from_folder, from, to_folder, to, how);
}

HOOK(int, renameat2, (int from_folder, const char *from, int to_folder, const char *to, unsigned how))
{
    __typeof__(&sys_renameat2) real = REAL(renameat2) ? REAL(renameat2) : sys_renameat2;
    int result;
    struct removal replaced = before_rename(to_folder, to, how);
    RETRY_ON_NAME(result, "rename", to_folder, to, real(from_folder, from, to_folder, to, how));
    return renamed(result, replaced, from_folder, from, to_folder, to);
}

static struct removal before_removal(int folder, const char *path)
{
    wait_out_pause();
    int saved = errno;
    struct file_stat file_stat;
    /* The kernel looks at the path first, since it may be a bad pointer. */
    bool is_known = guard_page() && stat_of_name(folder, path, &file_stat);
    errno = saved;
    if (is_known && !S_ISLNK(file_stat.mode)) {
        return (struct removal){-1, EVENT_NO_LINK};
    }
    return (struct removal){lifted_slot(folder, path), is_known ? twin_flag(&file_stat) : 0};
}

static int removed(int result, struct removal removal, int folder, const char *path)
{
    if (result == 0) {
        release_lifted(removal.lifted_slot);
        if (is_watched(path)) {
            report_name(EVENT_UNLINK, removal.event_flags, folder, path, "");
        }
    }
    return removal_of_pruned(result, folder, path);
}

#define REMOVAL(name)                                                                                                  \
    HOOK(int, name, (const char *path))                                                                                \
    {                                                                                                                  \
        struct removal removal = before_removal(AT_FDCWD, path);                                                       \
        return removed(REAL(name)(path), removal, AT_FDCWD, path);                                                     \
    }

REMOVAL(unlink)
REMOVAL(remove)
REMOVAL(rmdir)

HOOK(int, unlinkat, (int folder, const char *path, int flags))
{
    struct removal removal = before_removal(folder, path);
    return removed(REAL(unlinkat)(folder, path, flags), removal, folder, path);
}
