#include "core/new_paths.h"

/* The job's own renames and symlinks end the trust at once. This bounds it against those of other programs. */
#define TRUSTED_NS (10 * 1000 * 1000)

/* The folder of this process's latest new file, if its path as given was the real one. */
static struct real_folder {
    uint64_t digest; /* the path's length, and its hash in the low half */
    uint64_t device;
    int64_t name_changes;
    int64_t checked_ns; /* by the filesystem's clock */
} latest;
static bool is_latest_in_use; /* a thread that finds it so asks /proc */

static bool path_as_given(const char *name, char *path)
{
    size_t length = 0;
    if (name[0] != '/') {
        long size = syscall(SYS_getcwd, path, PATH_MAX);
        if (size <= 0 || path[0] != '/') {
            return false;
        }
        length = (size_t)size;
        path[length - 1] = '/';
        name += strncmp(name, "./", 2) ? 0 : 2;
    }
    if (length + strlen(name) >= PATH_MAX) {
        return false;
    }
    append_text(path + length, name);
    return true;
}

static uint64_t folder_digest(const char *path)
{
    size_t length = (size_t)(strrchr(path, '/') - path);
    return (uint64_t)length << 32 | hash_text(path, length);
}

static bool is_known_real(const struct real_folder *folder)
{
    int64_t age_ns = folder->checked_ns - latest.checked_ns;
    bool is_same = folder->digest == latest.digest && folder->device == latest.device;
    return is_same && folder->name_changes == latest.name_changes && age_ns >= 0 && age_ns < TRUSTED_NS;
}

static bool find_path(struct shared_state *page, int fd, const char *name, const struct file_stat *file, char *path)
{
    if (!path_as_given(name, path)) {
        return path_of_fd(fd, path);
    }
    struct real_folder folder = {folder_digest(path), file->device, LOAD(page->events.name_changes), file->changed_ns};
    if (is_known_real(&folder)) {
        return true;
    }
    if (!path_of_fd(fd, path)) {
        return false;
    }
    latest = folder_digest(path) == folder.digest ? folder : (struct real_folder){0};
    return true;
}

bool path_of_new_file(struct shared_state *page, int fd, const char *name, const struct file_stat *file, char *path)
{
    if (!path || !SWAP_IF(is_latest_in_use, false, true)) {
        return path_of_fd(fd, path);
    }
    bool is_found = find_path(page, fd, name, file, path);
    STORE(is_latest_in_use, false);
    return is_found;
}
