#include "core/pruned.h"

#include "core/link.h"

static uint64_t key_of(const char *path)
{
    size_t length = strlen(path);
    return (uint64_t)length << 32 | hash_text(path, length);
}

static bool find_key(const char *path, bool takes_it)
{
    uint64_t key = key_of(path);
    struct shared_state *page = guard_page();
    if (!page) {
        return false;
    }
    uint64_t *slots = page->pruned.keys;
    bool is_found = false;
    for (int i = 0; i < PRUNED_SLOTS; i++) { /* a deletion that was tried twice has two */
        is_found |= LOAD(slots[i]) == key && (!takes_it || SWAP_IF(slots[i], key, 0));
    }
    return is_found;
}

static bool may_be_pruned(int result)
{
    struct shared_state *page = result < 0 && errno == ENOENT ? guard_page() : NULL;
    return page && LOAD(page->pruned.count);
}

/* `path` has PATH_MAX bytes, and gains a slash. */
static bool is_pruned_folder(char *path)
{
    if (strlen(path) + 2 > PATH_MAX || !find_key(path, false)) {
        return false;
    }
    append_text(path + strlen(path), "/");
    return find_key(path, false);
}

static SLOW_PATH bool names_pruned_folder(int folder, const char *name)
{
    PATH_BUFFER(path);
    return path_of_name(folder, name, path) && is_pruned_folder(path);
}

/* Whether the outermost folder that is missing on the way to `name` is a deleted one. */
static SLOW_PATH bool lies_in_pruned_folder(int folder, const char *name)
{
    PATH_BUFFER(outer);
    PATH_BUFFER(path);
    if (!outer || strlen(name) >= PATH_MAX) {
        return false;
    }
    append_text(outer, name);
    for (char *slash = strrchr(outer, '/'); slash; slash = strrchr(outer, '/')) {
        *slash = '\0';
        if (path_of_name(folder, outer, path)) {
            return is_pruned_folder(path);
        }
    }
    return false;
}

static SLOW_PATH bool take_pruned(int folder, const char *name)
{
    PATH_BUFFER(path);
    return path_of_name(folder, name, path) ? find_key(path, true) : lies_in_pruned_folder(folder, name);
}

int removal_of_pruned(int result, int folder, const char *name)
{
    if (!may_be_pruned(result)) {
        return result;
    }
    bool was_pruned = take_pruned(folder, name);
    errno = ENOENT;
    return was_pruned ? 0 : result;
}

/* Opens a folder and removes it, after which nothing can ever be put into it. */
static int open_removed_folder(const char *parent)
{
    char path[64];
    append_number(append_text(append_text(path, parent), "/.elbowroom-empty-"), (uint64_t)syscall(SYS_gettid));
    if (syscall(SYS_mkdirat, AT_FDCWD, path, 0700) != 0) {
        return -1;
    }
    int fd = sys_open(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, 0);
    syscall(SYS_unlinkat, AT_FDCWD, path, AT_REMOVEDIR);
    return fd;
}

/* The job may close the descriptor and use its number again, and must never be led to empty some other folder. */
static bool is_removed_folder(int fd, struct stat *status)
{
    return fd >= 0 && syscall(SYS_fstat, fd, status) == 0 && S_ISDIR(status->st_mode) && status->st_nlink == 0;
}

/* The same one each time, since rmtree checks that it has opened what lstat showed. -1 if none can be made. */
static int empty_folder(struct stat *status)
{
    static int kept = -1;
    static const char *const parents[] = {"/dev/shm", "/tmp"};
    int fd = LOAD(kept);
    if (is_removed_folder(fd, status)) {
        return fd;
    }
    for (size_t i = 0; i < sizeof parents / sizeof *parents; i++) {
        int made = open_removed_folder(parents[i]);
        if (is_removed_folder(made, status) && SWAP_IF(kept, fd, made)) {
            return made;
        }
        if (made >= 0) {
            sys_close(made);
        }
    }
    fd = LOAD(kept); /* another thread may have been first */
    return is_removed_folder(fd, status) ? fd : -1;
}

int lstat_of_pruned(int result, const char *name, struct stat *status)
{
    if (!may_be_pruned(result)) {
        return result;
    }
    bool is_shown = names_pruned_folder(AT_FDCWD, name) && empty_folder(status) >= 0;
    errno = ENOENT;
    return is_shown ? 0 : result;
}

int open_of_pruned(int result, int folder, const char *name, int flags)
{
    if (!may_be_pruned(result) || flags & (O_ACCMODE | O_CREAT | O_DIRECTORY | O_NOFOLLOW)) {
        return result;
    }
    struct stat status;
    int empty = names_pruned_folder(folder, name) ? empty_folder(&status) : -1;
    int fd = empty < 0 ? -1 : sys_fcntl(empty, flags & O_CLOEXEC ? F_DUPFD_CLOEXEC : F_DUPFD, 0);
    errno = ENOENT;
    return fd;
}
