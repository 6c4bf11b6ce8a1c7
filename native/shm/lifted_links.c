#include "shm/lifted_links.h"

#include <time.h>

#include "core/link.h"

static const char *skip_number(const char *text, int *number)
{
    const char *start = text;
    for (*number = 0; text && *text >= '0' && *text <= '9' && text - start < 9; text++) {
        *number = *number * 10 + (*text - '0');
    }
    return text == start ? NULL : text;
}

static const char *skip_text(const char *text, const char *expected)
{
    return text && !strncmp(text, expected, strlen(expected)) ? text + strlen(expected) : NULL;
}

/* The slot that the text of a link of ours names, or -1. */
static int slot_in(const char *text)
{
    int number;
    const char *rest = skip_number(skip_text(text, "/proc/"), &number);
    rest = skip_number(skip_text(rest, "/task/"), &number);
    rest = skip_number(skip_text(rest, "/fd/"), &number);
    while (rest && *rest == '/') {
        rest = skip_number(rest + 1, &number);
    }
    return rest && !*rest ? number : -1;
}

bool is_lifted_text(const char *text)
{
    return slot_in(text) >= 0;
}

static int read_link(int folder, const char *path, char text[LINK_TEXT_BYTES])
{
    ssize_t length = sys_readlink(folder, path, text, LINK_TEXT_BYTES - 1);
    if (length <= 0) {
        return -1;
    }
    text[length] = '\0';
    return slot_in(text);
}

/* Containers can share /dev/shm without sharing /proc, so a link carries, as the nanoseconds of its time, the pid
 * namespace in which it makes sense. */
static long namespace_mark(void)
{
    struct stat status;
    return syscall(SYS_newfstatat, AT_FDCWD, "/proc/self/ns/pid", &status, 0) == 0 ? (long)(status.st_ino % 1000000000)
                                                                                   : 0;
}

static bool is_from_here(int folder, const char *path)
{
    struct file_stat file_stat;
    return stat_of_name(folder, path, &file_stat) && file_stat.modified_ns % 1000000000 == namespace_mark();
}

bool make_link(const char *backing, const char *path)
{
    if (syscall(SYS_symlinkat, backing, AT_FDCWD, path) != 0) {
        return false;
    }
    struct timespec times[2] = {{0, UTIME_OMIT}, {time(NULL), namespace_mark()}};
    syscall(SYS_utimensat, AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
    return true;
}

/* ENOTDIR: another process has the supervisor's id by now. */
static bool is_dead_end(int error)
{
    return error == ENOENT || error == ENOTDIR;
}

bool clear_stale_link(int folder, const char *path, int flags)
{
    int error = errno;
    char text[LINK_TEXT_BYTES];
    bool is_in_the_way = flags & O_CREAT && (error == EEXIST || error == ELOOP || is_dead_end(error));
    bool is_stale = is_in_the_way && read_link(folder, path, text) >= 0 &&
                    syscall(SYS_faccessat, AT_FDCWD, text, F_OK) != 0 && is_dead_end(errno);
    bool cleared = is_stale && is_from_here(folder, path) && syscall(SYS_unlinkat, folder, path, 0) == 0;
    errno = error;
    return cleared;
}

int lifted_slot(int folder, const char *path)
{
    struct shared_state *page = guard_page();
    if (!page || !LOAD(page->shm.link_prefix[0])) {
        return -1;
    }
    int saved = errno;
    char text[LINK_TEXT_BYTES];
    struct file_stat link;
    int slot = read_link(folder, path, text);
    bool is_ours = slot >= 0 && skip_text(text, page->shm.link_prefix);
    bool is_last_name = is_ours && stat_of_name(folder, path, &link) && link.links == 1;
    errno = saved;
    return is_last_name ? slot : -1;
}

/* So that the memory goes back at once. A name that goes in any other way is noticed by the supervisor, later. */
SLOW_PATH void release_lifted(int slot)
{
    int saved = errno;
    struct request *request = slot < 0 ? NULL : take_scratch(sizeof *request);
    int channel = request ? channel_open() : -1;
    if (channel >= 0) {
        request->fd = slot;
        channel_send(channel, request, REQUEST_RELEASE);
        sys_close(channel);
    }
    if (request) {
        free_scratch(request, sizeof *request);
    }
    errno = saved;
}
