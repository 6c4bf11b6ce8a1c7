#include "core/move.h"

#include <sys/file.h>

#include "core/descriptors.h"
#include "core/maps.h"

#define TIMESTAMP_TICK_MS 20 /* file times advance with the kernel's tick, at worst every 10 ms */

struct directory_entry {
    uint64_t inode;
    int64_t next;
    unsigned short length;
    unsigned char type;
    char name[];
};

int frozen_by;
int switch_count;
static struct file_stat frozen_file;
static bool has_forked;

bool find_descriptors(const struct file_stat *file, struct descriptor_set *set, int most_descriptors)
{
    set->count = 0;
    int listing = sys_open(AT_FDCWD, "/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
    if (listing < 0) {
        return false;
    }
    uint64_t buffer[64];
    long filled;
    bool fits = true;
    while (fits && (filled = syscall(SYS_getdents64, listing, buffer, sizeof buffer)) > 0) {
        for (long at = 0; fits && at < filled;) {
            const struct directory_entry *entry = (const void *)((char *)buffer + at);
            struct file_stat file_stat;
            int fd = number_in(entry->name);
            if (stat_of_fd(fd, &file_stat) && is_same_file(&file_stat, file) &&
                (fits = set->count < MOST_DESCRIPTORS)) {
                set->fds[set->count++] = fd;
            }
            fits = fits && --most_descriptors > 0;
            at += entry->length;
        }
    }
    sys_close(listing);
    return fits && filled == 0;
}

struct locks {
    bool is_known;
    int whole_file; /* LOCK_SH or LOCK_EX if flock has locked it */
};

/* Stops at a lock of any other kind. */
static bool note_lock(char *line, void *context)
{
    struct locks *locks = context;
    locks->is_known = true;
    if (strncmp(line, "lock:", strlen("lock:"))) {
        return false;
    }
    locks->whole_file = strstr(line, " WRITE ") ? LOCK_EX : LOCK_SH;
    return !strstr(line, " FLOCK ");
}

/* The descriptor's flock, or 0 for none. -1 if it has another kind of lock, or that cannot be found out. */
static int lock_of(int fd)
{
    char path[FD_PATH_BYTES];
    char buffer[256];
    struct locks locks = {false, 0};
    append_number(append_text(path, "/proc/self/fdinfo/"), (uint64_t)fd);
    return find_line(path, buffer, sizeof buffer, note_lock, &locks) || !locks.is_known ? -1 : locks.whole_file;
}

bool has_locks(const struct descriptor_set *set)
{
    for (int i = 0; i < set->count; i++) {
        if (lock_of(set->fds[i])) {
            return true;
        }
    }
    return false;
}

/* An flock, such as HDF5's, belongs to a descriptor and can be taken again on its replacement. A record lock belongs
 * to the process, which would lose it on closing the spare descriptor. */
static bool can_carry_locks(const struct descriptor_set *set)
{
    for (int i = 0; i < set->count; i++) {
        if (lock_of(set->fds[i]) < 0) {
            return false;
        }
    }
    return true;
}

static bool carry_locks(const struct descriptor_set *set)
{
    for (int i = 0; i < set->count; i++) {
        int lock = lock_of(set->fds[i]);
        if (lock < 0 || (lock && syscall(SYS_flock, set->replacements[i], lock | LOCK_NB) != 0)) {
            return false;
        }
    }
    return true;
}

/* Duplicates share their flags, and O_NONBLOCK means nothing to a regular file. */
static bool are_duplicates(int one, int other)
{
    int flags = sys_fcntl(one, F_GETFL, 0);
    if (flags != sys_fcntl(other, F_GETFL, 0)) {
        return false;
    }
    sys_fcntl(one, F_SETFL, flags ^ O_NONBLOCK);
    bool followed = flags != sys_fcntl(other, F_GETFL, 0);
    sys_fcntl(one, F_SETFL, flags);
    return followed;
}

bool open_replacements(struct descriptor_set *set, const char *path)
{
    for (int i = 0; i < set->count; i++) {
        int twin = 0;
        while (twin < i && !are_duplicates(set->fds[twin], set->fds[i])) {
            twin++;
        }
        int flags = sys_fcntl(set->fds[i], F_GETFL, 0) & (O_ACCMODE | O_APPEND | O_SYNC | O_NONBLOCK | O_PATH);
        set->replacements[i] = twin < i ? set->replacements[twin] : sys_open(AT_FDCWD, path, flags | O_CLOEXEC, 0);
        if (set->replacements[i] < 0) {
            struct descriptor_set opened = *set;
            opened.count = i;
            close_replacements(&opened, false);
            return false;
        }
    }
    return true;
}

void close_replacements(struct descriptor_set *set, bool put_in_place)
{
    for (int i = 0; put_in_place && i < set->count; i++) {
        int fd = set->fds[i];
        lseek(set->replacements[i], lseek(fd, 0, SEEK_CUR), SEEK_SET);
        int flags = sys_fcntl(fd, F_GETFD, 0) & FD_CLOEXEC ? O_CLOEXEC : 0;
        while (syscall(SYS_dup3, set->replacements[i], fd, flags) < 0 && (errno == EINTR || errno == EBUSY)) {
        }
        hint_kind(fd, KIND_UNKNOWN);
    }
    for (int i = 0; i < set->count; i++) {
        int first = 0;
        while (set->replacements[first] != set->replacements[i]) {
            first++;
        }
        if (first == i) {
            sys_close(set->replacements[i]);
        }
    }
}

bool stop_other_writers(int fd)
{
    if (!SWAP_IF(frozen_by, 0, thread_id())) {
        return false;
    }
    STORE(has_forked, false);
    if (!stat_of_fd(fd, &frozen_file)) {
        thaw();
        return false;
    }
    return true;
}

void wait_while_frozen(int fd)
{
    struct file_stat file_stat;
    /* The freezing thread itself can get here, from a signal handler. Its write then spoils the move. */
    while (is_anything_frozen() && LOAD(frozen_by) != thread_id() && stat_of_fd(fd, &file_stat) &&
           is_same_file(&file_stat, &frozen_file)) {
        sleep_ms(2);
    }
}

void thaw(void)
{
    STORE(frozen_by, 0);
}

void spoil_freeze(void)
{
    STORE(has_forked, true);
}

static bool is_movable(const struct file_stat *file, struct descriptor_set *set)
{
    return file->links <= 1 && find_descriptors(file, set, INT_MAX) && can_carry_locks(set) && !is_mapped_here(file);
}

bool freeze(int fd)
{
    struct descriptor_set set;
    if (!stop_other_writers(fd)) {
        return false;
    }
    /* A write that was already under way either shows in this snapshot or gets a later time than it. */
    sleep_ms(TIMESTAMP_TICK_MS);
    bool frozen = fresh_stat_of_fd(fd, &frozen_file) && is_movable(&frozen_file, &set);
    sleep_ms(TIMESTAMP_TICK_MS);
    if (!frozen) {
        thaw();
    }
    return frozen;
}

static bool is_unchanged(int fd)
{
    struct file_stat now;
    return fresh_stat_of_fd(fd, &now) && is_same_file(&now, &frozen_file) && now.size == frozen_file.size &&
           now.modified_ns == frozen_file.modified_ns && now.links == frozen_file.links && !LOAD(has_forked);
}

/* The last step that can fail. */
static SLOW_PATH bool give_name_away(int fd, const char *link)
{
    PATH_BUFFER(path);
    struct file_stat named;
    if (!link[0]) {
        return frozen_file.links == 0 && is_unchanged(fd);
    }
    return path_of_fd(fd, path) && stat_of_name(AT_FDCWD, path, &named) && is_same_file(&named, &frozen_file) &&
           is_unchanged(fd) && sys_rename(link, path);
}

SLOW_PATH bool switch_to(int fd, const char *target, const char *link)
{
    struct descriptor_set set;
    struct file_stat copy;
    if (!is_movable(&frozen_file, &set) || !open_replacements(&set, target)) {
        return false;
    }
    bool switched = set.count > 0 && fresh_stat_of_fd(set.replacements[0], &copy) && copy.size == frozen_file.size &&
                    carry_locks(&set) && give_name_away(fd, link);
    ADD(switch_count, switched);
    close_replacements(&set, switched);
    return switched;
}
