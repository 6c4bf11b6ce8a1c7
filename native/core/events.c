#include "core/events.h"

#include "core/descriptors.h"
#include "core/new_paths.h"

static uint8_t *name_slot(struct shared_state *page, const char *path)
{
    size_t length;
    const char *base = base_name(path, &length);
    return &page->events.names[hash_text(base, length) % NAME_SLOTS];
}

bool is_watched(const char *path)
{
    struct shared_state *page = guard_page();
    if (!page) {
        return false;
    }
    /* safetensors gives a file its name by a call that we do not see, and the job may read it back at once. */
    const char *extension = strrchr(path, '.');
    return LOAD(*name_slot(page, path)) || (extension && !strcmp(extension, ".safetensors"));
}

void watch_name(const char *path)
{
    struct shared_state *page = guard_page();
    if (page) {
        STORE(*name_slot(page, path), 1);
    }
}

/* Whether the supervisor has read on from `tail`. One that lets the time pass is not waited for again. */
static SLOW_PATH bool outwait_reader(struct shared_state *page, int64_t tail)
{
    int saved = errno;
    int64_t deadline = now_ms() + ANSWER_MS;
    while (LOAD(page->events.tail) == tail && LOAD(page->remedies) && !LOAD(page->silent) && !LOAD(page->closed)) {
        sleep_ms(5);
        if (now_ms() >= deadline) {
            STORE(page->silent, 1);
        }
    }
    errno = saved;
    return LOAD(page->events.tail) != tail;
}

/* The position of `cells` free cells, or -1. New files may fill only part of the ring: to miss one means that no
 * remedy touches it, while a missed read or link puts all the others in doubt. */
static int64_t take_cells(struct shared_state *page, enum event_kind kind, int64_t cells)
{
    bool is_new_file = kind == EVENT_WRITE || kind == EVENT_MKDIR;
    int64_t usable = is_new_file ? RING_CELLS * 3 / 4 : RING_CELLS;
    for (;;) {
        int64_t head = LOAD(page->events.head);
        int64_t tail = LOAD(page->events.tail);
        if (head + cells - tail > usable) {
            if (outwait_reader(page, tail)) {
                continue;
            }
            ADD(*(is_new_file ? &page->events.lost_writes : &page->events.lost_events), 1);
            return -1;
        }
        if (SWAP_IF(page->events.head, head, head + cells)) {
            return head;
        }
    }
}

void post_event(enum event_kind kind, int flags, const struct file_stat *file_stat, const char *path, const char *other)
{
    struct shared_state *page = guard_page();
    if (!page || sandbox.has_other_paths || is_bytecode_cache(path)) {
        return;
    }
    if (kind == EVENT_RENAME || kind == EVENT_SYMLINK) {
        ADD(page->events.name_changes, 1);
    }
    int64_t pid = outer_pid(); /* before a cell is taken, since it may have to be asked for */
    size_t path_bytes = strnlen(path, PATH_MAX);
    size_t other_bytes = strnlen(other, PATH_MAX);
    size_t cells = (sizeof(struct event) + path_bytes + other_bytes + CELL_BYTES - 1) / CELL_BYTES;
    int64_t position = take_cells(page, kind, (int64_t)cells);
    if (position < 0) {
        return;
    }
    struct event *event = (struct event *)(void *)(page->events.ring + position % RING_CELLS * CELL_BYTES);
    event->kind = (uint8_t)kind;
    event->flags = (uint8_t)flags;
    event->path_bytes = (uint16_t)path_bytes;
    event->other_bytes = (uint16_t)other_bytes;
    event->pid = pid;
    event->device = file_stat ? file_stat->device : 0;
    event->inode = file_stat ? file_stat->inode : 0;
    event->born_ns = file_stat ? file_stat->born_ns : 0;
    memcpy(event + 1, path, path_bytes);
    memcpy((char *)(event + 1) + path_bytes, other, other_bytes);
    STORE(event->stamp, position + 1);
}

static void count_as_lost(void)
{
    struct shared_state *page = guard_page();
    if (page) {
        ADD(page->events.lost_events, 1);
    }
}

SLOW_PATH void report_name(enum event_kind kind, int flags, int folder, const char *name, const char *other)
{
    int saved = errno;
    PATH_BUFFER(path);
    if (path_of_name(folder, name, path)) {
        post_event(kind, flags, NULL, path, other);
    } else if (kind == EVENT_MISSING && name[0] == '/') { /* its folder has gone too */
        post_event(kind, 0, NULL, name, other);
    } else if (kind == EVENT_MISSING) {
        if (path_of_name(folder, ".", path) && strlen(path) + strlen(name) < PATH_MAX) {
            append_text(path + strlen(path) - 1, name);
            post_event(kind, 0, NULL, path, other);
        }
    } else if (errno != ENOENT) {
        count_as_lost();
    }
    errno = saved;
}

SLOW_PATH void report_pair(enum event_kind kind, int flags, int from_folder, const char *from, int to_folder,
                           const char *to)
{
    int saved = errno;
    PATH_BUFFER(from_path);
    PATH_BUFFER(to_path);
    watch_name(to);
    if (path_of_name(from_folder, from, from_path) && path_of_name(to_folder, to, to_path)) {
        post_event(kind, flags, NULL, from_path, to_path);
    } else {
        count_as_lost();
    }
    errno = saved;
}

/* Returns whether the file has data in it. */
static SLOW_PATH bool report_write(struct shared_state *page, int fd, const char *plain_name, int open_flags,
                                   bool was_new)
{
    struct file_stat file;
    enum file_kind kind = look_up_kind(fd, &file);
    if (kind == KIND_OTHER || file.links == 0) {
        return false;
    }
    PATH_BUFFER(path);
    /* On other filesystems, a file's times may be coarse, or go by a server's clock. */
    bool has_path =
        plain_name && kind == KIND_LOCAL ? path_of_new_file(page, fd, plain_name, &file, path) : path_of_fd(fd, path);
    if (!has_path) {
        return false;
    }
    watch_name(path);
    int flags = (open_flags & O_ACCMODE) == O_RDWR ? EVENT_MAPPABLE : 0;
    if (file.size == 0) {
        flags |= was_new ? EVENT_EMPTY | EVENT_NEW_NAME : EVENT_EMPTY;
    }
    post_event(EVENT_WRITE, flags, &file, path, "");
    return file.size > 0;
}

/* A read through a link such as latest.pt counts for the link and for the file behind it. */
static SLOW_PATH void report_read(int fd, int folder, const char *name)
{
    PATH_BUFFER(path);
    struct file_stat file_stat;
    report_name(EVENT_READ, 0, folder, name, "");
    if (stat_of_name(folder, name, &file_stat) && S_ISLNK(file_stat.mode) && path_of_fd(fd, path)) {
        post_event(EVENT_READ, 0, NULL, path, "");
    }
}

void report_open(int fd, int folder, const char *name, int open_flags, enum novelty novelty)
{
    int saved = errno;
    hint_kind(fd, KIND_UNKNOWN);
    struct shared_state *page = guard_page();
    if (!page || open_flags & (O_PATH | O_DIRECTORY)) {
        return;
    }
    bool may_read = (open_flags & O_ACCMODE) != O_WRONLY;
    if ((open_flags & O_ACCMODE) != O_RDONLY || novelty != OLD_FILE) {
        const char *plain_name = novelty == NEW_NAME && folder == AT_FDCWD ? name : NULL;
        may_read &= report_write(page, fd, plain_name, open_flags, novelty != OLD_FILE);
    }
    if (may_read && is_watched(name)) {
        report_read(fd, folder, name);
    }
    errno = saved;
}
