/* A stand-in is a symlink that elbowroom put in a file's place: the name of a lifted segment, or of a spilled file. It
 * is known by its text alone, so those of other runs and other nodes count too. All of these keep errno. */
#ifndef ELBOWROOM_STAND_INS_H
#define ELBOWROOM_STAND_INS_H

#include "base/sys.h"

enum link_kind {
    NO_LINK, /* or no longer one */
    PLAIN_LINK,
    STAND_IN,
};

/* False in an unguarded process and under --observe, where links look like what they are. */
bool is_disguising(void);

/* For a stand-in, also what lstat would say of the file. `path` may be a bad pointer. */
enum link_kind look_through(int folder, const char *path, struct stat *file);
bool is_stand_in(int folder, const char *path);

/* As open without O_NOFOLLOW and O_CREAT. It sets errno, to ELOOP for any other symlink. */
int open_stand_in(const char *path, int flags);

/* Follows the job's own symlinks. True if they end in a stand-in, whose path from `folder` is then in `found`, which
 * has PATH_MAX bytes or is NULL. */
bool find_stand_in(int folder, const char *path, char *found);

static inline int sys_stat(int folder, const char *path, struct stat *status, int flags)
{
    return (int)syscall(SYS_newfstatat, folder, path, status, flags);
}

#endif
