#include "write/early_hold.h"

#include "core/descriptors.h"

#define LOOK_EVERY_BYTES (64 << 10)
#define LARGE_WRITE_BYTES (1 << 20) /* a smaller one may be a log's, which is what the room is spared for */
#define SPARE_BYTES (16 << 20)
#define LARGEST_SPARE_SHARE 16
#define EXT4_MAGIC 0xEF53
#define XFS_MAGIC 0x58465342
#define OVERLAY_MAGIC 0x794C7630

static int64_t unwatched_bytes;

/* Others may compress, so that a size says nothing. */
static bool stores_as_given(const struct statfs *status)
{
    uint32_t type = (uint32_t)status->f_type;
    return type == EXT4_MAGIC || type == XFS_MAGIC || type == TMPFS_MAGIC || type == OVERLAY_MAGIC;
}

/* Takes the digits out of `path`. */
static uint32_t shape_digest(char *path)
{
    size_t length = 0;
    for (const char *letter = path; *letter; letter++) {
        if (*letter < '0' || *letter > '9') {
            path[length++] = *letter;
        }
    }
    return hash_text(path, length);
}

/* A file under a random name is known by the length that it was given beforehand. */
static int64_t expected_bytes(struct shared_state *page, int fd, const struct file_stat *file)
{
    PATH_BUFFER(path);
    uint32_t digest = path_of_fd(fd, path) ? shape_digest(path) : 0;
    int64_t expected = 0;
    for (int i = 0; i < EXPECTED_SLOTS; i++) {
        int64_t bytes = LOAD(page->early_holds.expected_files[i].bytes);
        bool is_sized_so = file->size >= bytes && file->size - bytes <= bytes / 1000 + 8192;
        if (bytes > expected && (LOAD(page->early_holds.expected_files[i].digest) == digest || is_sized_so)) {
            expected = bytes;
        }
    }
    return expected;
}

static bool is_spared(struct shared_state *page, uint64_t device)
{
    for (int i = 0; i < SPARED_SLOTS; i++) {
        if (LOAD(page->early_holds.spared_devices[i]) == device) {
            return true;
        }
    }
    return false;
}

/* The new blocks that a large write of `bytes` takes at least; 0 for any other call. */
static int64_t bytes_that_call_needs(const struct transfer *transfer, int64_t bytes, const struct file_stat *file)
{
    if (transfer->may_be_short || bytes < LARGE_WRITE_BYTES) {
        return 0;
    }
    int64_t start = transfer->offset < 0 ? lseek(transfer->fd, 0, SEEK_CUR) : transfer->offset;
    if (start < 0) {
        return 0;
    }
    if (file->allocated < file->size) {
        return bytes - file->allocated; /* nobody knows where a sparse file's blocks are */
    }
    return file->allocated > start ? bytes - (file->allocated - start) : bytes;
}

/* What the file still needs, if that is more than is free and this call would eat into the spare room; else 0. */
static int64_t bytes_that_cannot_fit(struct shared_state *page, const struct transfer *transfer, struct file_stat *file)
{
    struct statfs status;
    if (fstatfs(transfer->fd, &status) != 0 || !stores_as_given(&status) || !status.f_blocks) {
        return 0;
    }
    int64_t total = (int64_t)status.f_blocks * status.f_bsize;
    int64_t left = (int64_t)(geteuid() ? status.f_bavail : status.f_bfree) * status.f_bsize;
    int64_t bytes = transfer->bytes < (size_t)total ? (int64_t)transfer->bytes : total;
    int64_t spare = SPARE_BYTES < total / LARGEST_SPARE_SHARE ? SPARE_BYTES : total / LARGEST_SPARE_SHARE;
    if (left - bytes >= spare || !stat_of_fd(transfer->fd, file) || !S_ISREG(file->mode) ||
        !is_spared(page, file->device)) {
        return 0;
    }
    int64_t need = expected_bytes(page, transfer->fd, file) - file->allocated;
    int64_t call_needs = bytes_that_call_needs(transfer, bytes, file);
    need = call_needs > need ? call_needs : need;
    return need > left && need < total ? need : 0;
}

void wait_if_it_cannot_fit(const struct transfer *transfer, struct hold *hold)
{
    /* Threads may lose one another's counts, which only moves the next look. */
    int64_t unwatched =
        transfer->bytes < LOOK_EVERY_BYTES ? LOAD(unwatched_bytes) + (int64_t)transfer->bytes : INT64_MAX;
    STORE(unwatched_bytes, unwatched < LOOK_EVERY_BYTES ? unwatched : 0);
    struct file_stat file;
    if (unwatched < LOOK_EVERY_BYTES || kind_of(transfer->fd, &file) != KIND_LOCAL ||
        !strcmp(transfer->call, "copy_file_range")) { /* which may share blocks, and take none */
        return;
    }
    hold->is_early = true;
    struct shared_state *page;
    while ((page = acting_page()) && (hold->need_bytes = bytes_that_cannot_fit(page, transfer, &file)) &&
           !has_waited_in_vain(page, &file) && hold_again(hold, ENOSPC)) {
    }
    hold_end(hold);
    hold->is_early = false;
}
