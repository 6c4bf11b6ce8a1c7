/* Raw system calls and small helpers. The library never calls a function that it hooks, and never allocates, so
 * everything here is safe in a signal handler, after fork, and inside an allocator. */
#ifndef ELBOWROOM_SYS_H
#define ELBOWROOM_SYS_H

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

#include "base/glibc.h"

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELEASE)
#define ADD(place, value) __atomic_add_fetch(&(place), (value), __ATOMIC_ACQ_REL)
#define SWAP_IF(place, expected, value) __sync_bool_compare_and_swap(&(place), (expected), (value))

/* For functions whose stack frame their callers' fast paths should not pay for. */
#define SLOW_PATH __attribute__((noinline))

#define FD_PATH_BYTES 48

/* Spelled out, because the oldest supported headers do not know statx. */
#if !defined(SYS_statx) && defined(__x86_64__)
#define SYS_statx 332
#elif !defined(SYS_statx) && defined(__aarch64__)
#define SYS_statx 291
#endif

#if !defined(SYS_memfd_create) && defined(__x86_64__)
#define SYS_memfd_create 319
#elif !defined(SYS_memfd_create) && defined(__aarch64__)
#define SYS_memfd_create 279
#endif

struct kernel_time {
    int64_t seconds;
    uint32_t nanoseconds;
    uint32_t unused;
};

struct kernel_statx {
    uint32_t mask, block_size;
    uint64_t attributes;
    uint32_t links, uid, gid;
    uint16_t mode, unused;
    uint64_t inode, size, blocks, attributes_mask;
    struct kernel_time accessed, born, changed, modified;
    uint32_t rdev_major, rdev_minor, dev_major, dev_minor;
    uint64_t spare[14];
};

struct file_stat {
    uint64_t device;
    uint64_t inode;
    int64_t size;
    int64_t allocated;
    int64_t born_ns;
    int64_t changed_ns;
    int64_t modified_ns;
    uint32_t mode;
    uint32_t links;
};

/* These two use what the kernel has cached: a plain stat on NFS writes the file's dirty pages out first. */
bool stat_of_fd(int fd, struct file_stat *file_stat);
bool stat_of_name(int folder, const char *path, struct file_stat *file_stat); /* does not follow a last symlink */
bool fresh_stat_of_fd(int fd, struct file_stat *file_stat);
bool is_same_file(const struct file_stat *one, const struct file_stat *other);

/* A call given a bad pointer must fail with EFAULT, not crash in a hook. So a hook reads what an argument points to
 * only after the kernel has, or after asking this. Keeps errno. */
bool is_readable(const void *start, size_t bytes);

int64_t free_bytes_of_fd(int fd); /* INT64_MAX when unknown or unlimited */
int64_t now_ms(void);
void sleep_ms(int duration_ms);

char *append_text(char *end, const char *text);
char *append_number(char *end, uint64_t number);
int number_in(const char *text); /* -1 unless it begins with a digit */
uint32_t hash_text(const char *text, size_t length);
const char *base_name(const char *path, size_t *length); /* ignores trailing slashes */

void proc_path_of_fd(int fd, char path[FD_PATH_BYTES]);

/* `path` has PATH_MAX bytes. Both fail when it is NULL. */
bool path_of_fd(int fd, char *path);
bool path_of_name(int folder, const char *name, char *path); /* absolute, with its folders' links resolved */

/* Calls `visit` on each line of a file in /proc until it returns true. `buffer` has to hold the longest line. */
bool find_line(const char *path, char *buffer, size_t size, bool (*visit)(char *line, void *context), void *context);

void *take_scratch(size_t size); /* NULL when there is none */
void free_scratch(void *scratch, size_t size);

/* PATH_MAX bytes until the end of the block, or NULL. A signal stack may have no room for even one path. */
#define PATH_BUFFER(name) char *name __attribute__((cleanup(free_path))) = take_path()
char *take_path(void);
void free_path(char **path);

/* A system call that makes a descriptor for the library's own use, also while the job has taken all that its soft limit
 * allows. The limit is as it was afterwards. */
int sys_make_descriptor(long number, long first, long second, long third, long fourth);

static inline int sys_open(int folder, const char *path, int flags, mode_t mode)
{
    return sys_make_descriptor(SYS_openat, folder, (long)path, flags, mode);
}

static inline void sys_close(int fd)
{
    syscall(SYS_close, fd);
}

static inline ssize_t sys_readlink(int folder, const char *path, char *text, size_t size)
{
    return syscall(SYS_readlinkat, folder, path, text, size);
}

static inline bool sys_unlink(const char *path)
{
    return syscall(SYS_unlinkat, AT_FDCWD, path, 0) == 0;
}

static inline bool sys_rename(const char *from, const char *to)
{
    return syscall(SYS_renameat, AT_FDCWD, from, AT_FDCWD, to) == 0;
}

static inline bool name_exists(int folder, const char *path)
{
    return syscall(SYS_faccessat, folder, path, F_OK) == 0 || errno != ENOENT;
}

static inline int sys_fcntl(int fd, int command, long argument)
{
    return (int)syscall(SYS_fcntl, fd, command, argument);
}

static inline int thread_id(void)
{
    return (int)syscall(SYS_gettid);
}

static inline bool is_room_error(int error)
{
    return error == ENOSPC || error == EDQUOT || error == EFBIG;
}

#endif
