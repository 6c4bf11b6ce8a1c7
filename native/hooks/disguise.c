/* Makes a stand-in look like the file that it stands for. Told the truth, mv, cp -a, tar and shutil.move would carry
 * the link and leave the data, and find -type f and rsync would pass it over. Listings are in listings.c, O_NOFOLLOW is
 * in opens.c, and hard links are in names.c. */
#include <sys/time.h>
#include <sys/xattr.h>

#include "base/hooks.h"
#include "core/pruned.h"
#include "hooks/stand_ins.h"

/* GNU tar exits with 1 if a folder's ctime moves while it reads there. A spill does that, but it puts the mtime back,
 * so going by that, tar still notices every name that the job changes. */
static int unchanged_for_tar(int result, struct stat *status)
{
    if (result == 0 && S_ISDIR(status->st_mode) && is_disguising() && !strcmp(program_invocation_short_name, "tar")) {
        status->st_ctim = status->st_mtim;
    }
    return result;
}

static int disguised(int result, int folder, const char *path, struct stat *status)
{
    /* Since Linux 6.11 a null path can stand for the descriptor itself. */
    if (result != 0 || !path || !S_ISLNK(status->st_mode)) {
        return unchanged_for_tar(result, status);
    }
    struct stat file;
    enum link_kind kind = look_through(folder, path, &file);
    if (kind == STAND_IN) {
        *status = file;
    }
    return kind == NO_LINK ? sys_stat(folder, path, status, AT_SYMLINK_NOFOLLOW) : 0;
}

/* The system call also serves where glibc lacks the function: the layout is the same on both supported machines. */
#define STAT(name, parameters, at, flags, ...)                                                                         \
    HOOK(int, name, parameters)                                                                                        \
    {                                                                                                                  \
        int result = IS_RESOLVED(name) ? REAL(name)(__VA_ARGS__) : sys_stat(at, path, status, flags);                  \
        bool is_lstat = #name[0] == 'l' || #name[2] == 'l';                                                            \
        return disguised(is_lstat ? lstat_of_pruned(result, path, status) : result, at, path, status);                 \
    }

#define FSTAT(name, parameters, ...)                                                                                   \
    HOOK(int, name, parameters)                                                                                        \
    {                                                                                                                  \
        int result = IS_RESOLVED(name) ? REAL(name)(__VA_ARGS__) : (int)syscall(SYS_fstat, fd, status);                \
        return unchanged_for_tar(result, status);                                                                      \
    }

/* Programs built before glibc 2.33 call the names with an x. */
#define STATS(suffix)                                                                                                  \
    FSTAT(fstat##suffix, (int fd, struct stat *status), fd, status)                                                    \
    FSTAT(__fxstat##suffix, (int layout, int fd, struct stat *status), layout, fd, status)                             \
    STAT(lstat##suffix, (const char *path, struct stat *status), AT_FDCWD, AT_SYMLINK_NOFOLLOW, path, status)          \
    STAT(__lxstat##suffix, (int layout, const char *path, struct stat *status), AT_FDCWD, AT_SYMLINK_NOFOLLOW, layout, \
         path, status)                                                                                                 \
    STAT(fstatat##suffix, (int folder, const char *path, struct stat *status, int flags), folder, flags, folder, path, \
         status, flags)                                                                                                \
    STAT(__fxstatat##suffix, (int layout, int folder, const char *path, struct stat *status, int flags), folder,       \
         flags, layout, folder, path, status, flags)

STATS()
STATS(64)

static int sys_statx(int folder, const char *path, int flags, unsigned wanted, struct kernel_statx *status)
{
    return (int)syscall(SYS_statx, folder, path, flags, wanted, status);
}

HOOK(int, statx, (int folder, const char *path, int flags, unsigned wanted, struct kernel_statx *status))
{
    __typeof__(&sys_statx) real = IS_RESOLVED(statx) ? REAL(statx) : sys_statx;
    int result = real(folder, path, flags, wanted, status);
    if (result != 0 || !path || !S_ISLNK(status->mode)) {
        return result;
    }
    struct stat file;
    enum link_kind kind = look_through(folder, path, &file);
    if (kind != PLAIN_LINK) {
        result = real(folder, path, kind == STAND_IN ? flags & ~AT_SYMLINK_NOFOLLOW : flags, wanted, status);
    }
    if (result == 0 && kind == STAND_IN) {
        status->links = (uint32_t)file.st_nlink;
    }
    return result;
}

static ssize_t link_read(ssize_t result, int folder, const char *path, const char *text)
{
    if (result > 0 && text[0] == '/' && is_stand_in(folder, path)) {
        errno = EINVAL; /* not a link */
        return -1;
    }
    return result;
}

HOOK(ssize_t, readlink, (const char *path, char *text, size_t size))
{
    if (!IS_RESOLVED(readlink)) {
        return sys_readlink(AT_FDCWD, path, text, size);
    }
    return link_read(REAL(readlink)(path, text, size), AT_FDCWD, path, text);
}

HOOK(ssize_t, readlinkat, (int folder, const char *path, char *text, size_t size))
{
    return link_read(REAL(readlinkat)(folder, path, text, size), folder, path, text);
}

HOOK(ssize_t, __readlink_chk, (const char *path, char *text, size_t size, size_t room))
{
    return link_read(REAL(__readlink_chk)(path, text, size, room), AT_FDCWD, path, text);
}

HOOK(ssize_t, __readlinkat_chk, (int folder, const char *path, char *text, size_t size, size_t room))
{
    return link_read(REAL(__readlinkat_chk)(folder, path, text, size, room), folder, path, text);
}

/* glibc's realpath reads links by an inner call. NULL unless `path` leads to a stand-in, where resolving then stops. */
static char *resolve_to_stand_in(const char *path, char *resolved)
{
    int saved = errno;
    PATH_BUFFER(stand_in);
    PATH_BUFFER(whole);
    bool is_found = find_stand_in(AT_FDCWD, path, stand_in) && path_of_name(AT_FDCWD, stand_in, whole);
    errno = saved;
    if (!is_found) {
        return NULL;
    }
    return resolved ? strcpy(resolved, whole) : strdup(whole);
}

HOOK(char *, realpath, (const char *path, char *resolved))
{
    char *found = resolve_to_stand_in(path, resolved);
    return found ? found : REAL(realpath)(path, resolved);
}

HOOK(char *, __realpath_chk, (const char *path, char *resolved, size_t room))
{
    char *found = room < PATH_MAX ? NULL : resolve_to_stand_in(path, resolved);
    return found ? found : REAL(__realpath_chk)(path, resolved, room);
}

HOOK(char *, canonicalize_file_name, (const char *path))
{
    char *found = resolve_to_stand_in(path, NULL);
    return found ? found : REAL(canonicalize_file_name)(path);
}

/* A call that would act on a link itself acts on a stand-in's file. */
#define FOLLOWING_BY_FLAG(name, parameters, ...)                                                                       \
    HOOK(int, name, parameters)                                                                                        \
    {                                                                                                                  \
        if (flags & AT_SYMLINK_NOFOLLOW && is_stand_in(folder, path)) {                                                \
            flags &= ~AT_SYMLINK_NOFOLLOW;                                                                             \
        }                                                                                                              \
        return REAL(name)(folder, path, __VA_ARGS__, flags);                                                           \
    }

FOLLOWING_BY_FLAG(faccessat, (int folder, const char *path, int mode, int flags), mode)
FOLLOWING_BY_FLAG(fchmodat, (int folder, const char *path, mode_t mode, int flags), mode)
FOLLOWING_BY_FLAG(fchownat, (int folder, const char *path, uid_t user, gid_t group, int flags), user, group)
FOLLOWING_BY_FLAG(utimensat, (int folder, const char *path, const struct timespec *times, int flags), times)

/* The hook is for the name with an l in front. */
#define FOLLOWING_BY_NAME(type, name, parameters, ...)                                                                 \
    HOOK(type, l##name, parameters)                                                                                    \
    {                                                                                                                  \
        return is_stand_in(AT_FDCWD, path) ? name(path, __VA_ARGS__) : REAL(l##name)(path, __VA_ARGS__);               \
    }

FOLLOWING_BY_NAME(int, chmod, (const char *path, mode_t mode), mode)
FOLLOWING_BY_NAME(int, chown, (const char *path, uid_t user, gid_t group), user, group)
FOLLOWING_BY_NAME(int, utimes, (const char *path, const struct timeval *times), times)
FOLLOWING_BY_NAME(ssize_t, getxattr, (const char *path, const char *key, void *value, size_t size), key, value, size)
FOLLOWING_BY_NAME(ssize_t, listxattr, (const char *path, char *keys, size_t size), keys, size)
FOLLOWING_BY_NAME(int, removexattr, (const char *path, const char *key), key)
FOLLOWING_BY_NAME(int, setxattr, (const char *path, const char *key, const void *value, size_t size, int how), key,
                  value, size, how)
