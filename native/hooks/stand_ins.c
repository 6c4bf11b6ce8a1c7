#include "hooks/stand_ins.h"

#include "core/descriptors.h"
#include "core/events.h"
#include "shm/lifted_links.h"

#define DIGITS "0123456789"
#define HEX_DIGITS DIGITS "abcdef"
#define STORE_PREFIX "/elbowroom-"
#define MOST_HOPS 40 /* as in the kernel */

bool is_disguising(void)
{
    struct shared_state *page = LOAD(attached_page);
    return page && !LOAD(page->observe);
}

/* Past `least` to `most` of `letters`, and the `end` that follows them. NULL if the text is not so. */
static const char *skip_run(const char *text, const char *letters, size_t least, size_t most, char end)
{
    size_t length = text ? strspn(text, letters) : 0;
    return length >= least && length <= most && text[length] == end ? text + length + 1 : NULL;
}

/* ".../elbowroom-7f3a2b-0c1d/1-models/model.1.pth"; see fileops/spill_store.py. */
static bool is_spilled_text(const char *text)
{
    const char *store = text + strlen(text);
    for (int level = 0; store && level < 3; level++) {
        store = memrchr(text, '/', (size_t)(store - text));
    }
    if (text[0] != '/' || !store || strncmp(store, STORE_PREFIX, strlen(STORE_PREFIX))) {
        return false;
    }
    const char *rest = skip_run(store + strlen(STORE_PREFIX), HEX_DIGITS, 6, 8, '-');
    const char *past_number = skip_run(rest, DIGITS, 1, NAME_MAX, '-');
    const char *shelf = skip_run(past_number ? past_number : rest, HEX_DIGITS, 4, 4, '/');
    return skip_run(shelf, DIGITS, 1, NAME_MAX, '-') != NULL;
}

/* /proc/self/fd/3 reads as a stand-in does while a spilled file is open. */
static bool is_in_proc(const struct file_stat *link)
{
    struct file_stat proc;
    return stat_of_name(AT_FDCWD, "/proc/self", &proc) && proc.device == link->device;
}

/* Anyone can make a link with a stand-in's text, and O_NOFOLLOW is there to keep a stranger's link from being followed.
 */
static bool has_fitting_owner(int folder, const char *path, const struct stat *file)
{
    struct stat link;
    return sys_stat(folder, path, &link, AT_SYMLINK_NOFOLLOW) == 0 &&
           (link.st_uid == file->st_uid || link.st_uid == (uid_t)syscall(SYS_geteuid));
}

/* Leaves a link's text in `text`. */
static enum link_kind examine(int folder, const char *path, char *text, struct stat *file)
{
    ssize_t length = text ? sys_readlink(folder, path, text, PATH_MAX - 1) : -1;
    if (length <= 0) {
        return NO_LINK;
    }
    text[length] = '\0';
    bool is_spilled = is_spilled_text(text);
    struct file_stat link;
    if (!is_spilled && !is_lifted_text(text)) {
        return PLAIN_LINK;
    }
    if (!stat_of_name(folder, path, &link)) {
        return NO_LINK;
    }
    if (is_spilled ? is_in_proc(&link) : !is_shm_device(LOAD(attached_page), link.device)) {
        return PLAIN_LINK;
    }
    if (sys_stat(AT_FDCWD, text, file, 0) == 0 && S_ISREG(file->st_mode) && has_fitting_owner(folder, path, file)) {
        file->st_nlink = link.links; /* a hard link to the file is one to its stand-in */
        return STAND_IN;
    }
    if (!stat_of_name(folder, path, &link) || !S_ISLNK(link.mode)) { /* deleted or brought home just now */
        return NO_LINK;
    }
    /* With its data out of reach, or another's, it has to show as a link, which the job may then copy. */
    if (is_spilled && is_watched(path)) {
        report_name(EVENT_READLINK, 0, folder, path, "");
    }
    return PLAIN_LINK;
}

SLOW_PATH enum link_kind look_through(int folder, const char *path, struct stat *file)
{
    if (!is_disguising()) {
        return PLAIN_LINK;
    }
    int saved = errno;
    PATH_BUFFER(text);
    enum link_kind kind = examine(folder, path, text, file);
    errno = saved;
    return kind;
}

bool is_stand_in(int folder, const char *path)
{
    struct stat file;
    return look_through(folder, path, &file) == STAND_IN;
}

SLOW_PATH int open_stand_in(const char *path, int flags)
{
    PATH_BUFFER(text);
    ssize_t length = text ? sys_readlink(AT_FDCWD, path, text, PATH_MAX - 1) : -1;
    if (length <= 0) {
        errno = errno == ENOENT ? ENOENT : ELOOP;
        return -1;
    }
    text[length] = '\0';
    if (!is_lifted_text(text) && !is_stand_in(AT_FDCWD, path)) {
        errno = ELOOP;
        return -1;
    }
    return sys_open(AT_FDCWD, text, flags & ~(O_NOFOLLOW | O_CREAT), 0);
}

SLOW_PATH bool find_stand_in(int folder, const char *path, char *found)
{
    if (!is_disguising() || !found) {
        return false;
    }
    int saved = errno;
    PATH_BUFFER(text);
    struct stat file;
    enum link_kind kind = examine(folder, path, text, &file);
    if (kind != NO_LINK) {
        append_text(found, path); /* the kernel has taken it, so it fits */
    }
    for (int hops = 0; kind == PLAIN_LINK && hops < MOST_HOPS; hops++) {
        size_t length;
        size_t kept = text[0] == '/' ? 0 : (size_t)(base_name(found, &length) - found);
        if (kept + strlen(text) >= PATH_MAX) {
            break;
        }
        append_text(found + kept, text);
        kind = examine(folder, found, text, &file);
    }
    errno = saved;
    return kind == STAND_IN;
}
