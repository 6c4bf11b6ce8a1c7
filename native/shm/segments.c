#include "shm/segments.h"

#include <stdlib.h>

#include "core/events.h"
#include "shm/lifted_links.h"
#include "shm/own_tensors.h"

#define TENSOR_PREFIX "torch_"
#define NCCL_PREFIX SHM_FOLDER "nccl-"

static bool has_made_segments;
static uint64_t newest_segment_inode;
static uint64_t newest_tensor_inode;

bool shm_path(const char *prefix, const char *name, char path[SHM_PATH_BYTES])
{
    if (!name) {
        return false;
    }
    name += strspn(name, "/");
    if (!*name || strchr(name, '/') || strlen(prefix) + strlen(name) > NAME_MAX) {
        return false;
    }
    append_text(append_text(append_text(path, SHM_FOLDER), prefix), name);
    return true;
}

static struct segment *slot_for(struct shared_state *page, const char *name)
{
    return &page->segment_slots[hash_text(name, strlen(name)) % SEGMENT_SLOTS];
}

static bool is_tensor_name(const char *name)
{
    size_t length = strlen(TENSOR_PREFIX);
    return !strncmp(name, TENSOR_PREFIX, length) && !name[length + strspn(name + length, "0123456789_")];
}

void note_segment(const char *path, const struct file_stat *file_stat)
{
    struct shared_state *page = guard_page();
    if (!page) {
        return;
    }
    const char *name = path + strlen(SHM_FOLDER);
    struct segment *slot = slot_for(page, name);
    STORE(has_made_segments, true);
    STORE(newest_segment_inode, file_stat->inode);
    if (is_tensor_name(name)) {
        STORE(newest_tensor_inode, file_stat->inode);
    }
    if (strlen(name) < sizeof slot->name && SWAP_IF(slot->pid, 0, -1)) {
        slot->inode = file_stat->inode;
        append_text(slot->name, name);
        STORE(slot->pid, outer_pid());
    } else {
        watch_name(path);
        post_event(EVENT_SEGMENT, 0, file_stat, path, "");
    }
}

void note_temporary(int fd, const char *path)
{
    int saved = errno;
    struct file_stat file_stat;
    if (strlen(path) == strlen(NCCL_PREFIX "XXXXXX") && !strncmp(path, NCCL_PREFIX, strlen(NCCL_PREFIX)) &&
        stat_of_fd(fd, &file_stat)) {
        note_segment(path, &file_stat);
    }
    errno = saved;
}

bool is_newest_segment(const struct file_stat *file_stat)
{
    return file_stat->inode == LOAD(newest_segment_inode);
}

bool is_newest_tensor(const struct file_stat *file_stat)
{
    return file_stat->inode == LOAD(newest_tensor_inode);
}

int unlink_segment(int (*real)(const char *), const char *prefix, const char *name)
{
    char path[SHM_PATH_BYTES];
    struct shared_state *page = guard_page();
    if (!page || !shm_path(prefix, name, path)) {
        return real(name);
    }
    int lifted = lifted_slot(AT_FDCWD, path);
    int result = real(name);
    if (result == 0) {
        const char *base = path + strlen(SHM_FOLDER);
        struct segment *slot = slot_for(page, base);
        int64_t pid = LOAD(slot->pid);
        if (pid > 0 && !strncmp(slot->name, base, sizeof slot->name)) {
            (void)SWAP_IF(slot->pid, pid, 0);
        } else if (is_watched(path)) {
            post_event(EVENT_UNLINK, 0, NULL, path, "");
        }
        release_lifted(lifted);
        note_unlinked_segment(path);
    }
    return result;
}

void forget_segments(void)
{
    STORE(has_made_segments, false);
    forget_own_tensors();
}

/* What a process leaves behind when it succeeds, it leaves on purpose. */
void note_exit(int status, void *unused)
{
    (void)unused;
    if (status == 0 && LOAD(has_made_segments) && !is_borrowing_memory()) {
        post_event(EVENT_EXIT, 0, NULL, "", "");
    }
}

void watch_exit(void)
{
    on_exit(note_exit, NULL);
}
