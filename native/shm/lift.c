/* Moves a segment out of the real /dev/shm at the moment when it turns out not to fit. */
#include "shm/lift.h"

#include <signal.h>

#include "core/link.h"
#include "core/move.h"
#include "shm/own_tensors.h"
#include "shm/places.h"
#include "shm/promises.h"
#include "shm/segments.h"

#define KEEP_SIZE 1
#define PIECE_BYTES ((off_t)2 << 20) /* one huge page */
#define QUICK_LISTING 128
#define EXEC_MS 500
#define TAKING_MS 200
#define SMALL_SEGMENT_BYTES (64 << 10) /* a larger one that fails to take its pages starves others meanwhile */

static uint64_t last_backed_inode;
static int lifting_by;
static int writes_under_way;

void begin_shm_write(void)
{
    for (;;) {
        __sync_add_and_fetch(&writes_under_way, 1);
        int lifter = __atomic_load_n(&lifting_by, __ATOMIC_SEQ_CST);
        if (!lifter || lifter == thread_id()) { /* the latter in a signal handler */
            return;
        }
        end_shm_write();
        while (LOAD(lifting_by)) {
            sleep_ms(1);
        }
    }
}

void end_shm_write(void)
{
    ADD(writes_under_way, -1);
}

void forget_lifts(void)
{
    STORE(lifting_by, 0);
    STORE(writes_under_way, 0);
}

/* A write that began before the freeze could land during the copy, and file times are too coarse to show it. */
static void drain_writes(int timeout_ms)
{
    __atomic_store_n(&lifting_by, thread_id(), __ATOMIC_SEQ_CST);
    int64_t deadline_ms = now_ms() + timeout_ms;
    while (__atomic_load_n(&writes_under_way, __ATOMIC_SEQ_CST) > 0 && now_ms() < deadline_ms) {
        sleep_ms(1);
    }
}

/* A program that another thread is starting has all our descriptors, but only until its exec. */
static bool take_lease(int fd, int timeout_ms)
{
    int64_t deadline_ms = now_ms() + timeout_ms;
    sys_fcntl(fd, F_SETSIG, SIGURG); /* a broken lease sends SIGIO otherwise, which kills; unlocking undoes this */
    while (sys_fcntl(fd, F_SETLEASE, F_WRLCK) != 0) {
        if (errno != EAGAIN || now_ms() >= deadline_ms) {
            return false;
        }
        sleep_ms(1);
    }
    return true;
}

/* Whether nothing but `set` leads to the file: no mapping, and no descriptor here or in any other process. A write
 * lease is granted only to the one open description of a file, but it cannot tell who else shares that description. So
 * the set first gets a new one, and then any sharer of the old one stands in the lease's way. */
static bool is_reached_only_by(struct descriptor_set *set, const struct file_stat *file, int timeout_ms)
{
    char path[FD_PATH_BYTES];
    proc_path_of_fd(set->fds[0], path);
    if (has_locks(set) || !open_replacements(set, path)) {
        return false;
    }
    close_replacements(set, true);
    bool is_granted = take_lease(set->fds[0], timeout_ms);
    bool has_no_leases = !is_granted && errno == EINVAL; /* gVisor */
    return is_granted || (has_no_leases && file->size == 0);
}

static bool copy_contents(int from, const char *backing, const struct file_stat *file)
{
    int target = sys_open(AT_FDCWD, backing, O_WRONLY | O_CLOEXEC, 0);
    if (target < 0) {
        return false;
    }
    bool copied = file->size == 0 || syscall(SYS_ftruncate, target, file->size) == 0;
    for (off_t at = 0; copied && from >= 0 && (at = lseek(from, at, SEEK_DATA)) >= 0;) {
        off_t end = lseek(from, at, SEEK_HOLE);
        copied =
            end > at && lseek(target, at, SEEK_SET) == at && syscall(SYS_sendfile, target, from, &at, end - at) > 0;
    }
    copied = copied && (from < 0 || errno == ENXIO);
    sys_close(target);
    return copied;
}

static bool move_to(int fd, const char *path, const char *backing, int timeout_ms)
{
    struct file_stat file;
    struct descriptor_set set;
    if (!stat_of_fd(fd, &file)) {
        return false;
    }
    /* Listing descriptors takes long in a process with thousands, and a new segment rarely has more than one. */
    if (!find_descriptors(&file, &set, file.size == 0 ? QUICK_LISTING : INT_MAX)) {
        set = (struct descriptor_set){.count = 1, .fds = {fd}};
    }
    if (set.count == 0 || !is_reached_only_by(&set, &file, timeout_ms)) {
        return false;
    }
    int reader = -1;
    if (file.allocated > 0) { /* the job's descriptor may be write-only, and a second one would wait for our lease */
        char own_path[FD_PATH_BYTES];
        proc_path_of_fd(fd, own_path);
        sys_fcntl(fd, F_SETLEASE, F_UNLCK);
        reader = sys_open(AT_FDCWD, own_path, O_RDONLY | O_CLOEXEC, 0);
    }
    bool moved = (file.allocated == 0 || reader >= 0) && copy_contents(reader, backing, &file);
    if (reader >= 0) {
        sys_close(reader);
        moved = moved && take_lease(fd, timeout_ms);
    }
    if (moved && open_replacements(&set, backing)) {
        struct file_stat now;
        moved = stat_of_fd(fd, &now) && now.size == file.size && now.modified_ns == file.modified_ns &&
                syscall(SYS_fchmod, set.replacements[0], file.mode & 07777) == 0 &&
                (file.links == 0 || replace_name(path, backing, &file));
        close_replacements(&set, moved);
    } else {
        moved = false;
    }
    if (!moved) {
        sys_fcntl(fd, F_SETLEASE, F_UNLCK);
    }
    for (int i = 0; moved && i < set.count; i++) {
        hint_kind(set.fds[i], KIND_LIFTED);
    }
    return moved;
}

static bool is_in_real_shm(int fd, struct file_stat *file_stat)
{
    struct shared_state *page = acting_page();
    return page && stat_of_fd(fd, file_stat) && S_ISREG(file_stat->mode) && is_shm_device(page, file_stat->device);
}

static SLOW_PATH bool lift(int fd, int64_t need_bytes, int flags)
{
    struct file_stat file_stat;
    if (is_borrowing_memory() || !is_in_real_shm(fd, &file_stat) || file_stat.links > 1) {
        return false;
    }
    struct place *place = take_scratch(sizeof *place);
    if (!place) {
        return false;
    }
    struct request *request = &place->request;
    place->channel = -1;
    request->flags = flags | (is_newest_segment(&file_stat) ? REQUEST_SEGMENT : 0);
    request->fd = fd;
    request->need_bytes = need_bytes;
    request->size_bytes = file_stat.size;
    request->device = file_stat.device;
    request->inode = file_stat.inode;
    int64_t deadline_ms = now_ms() + ANSWER_MS;
    bool is_stopped;
    while (!(is_stopped = stop_other_writers(fd)) && now_ms() < deadline_ms) {
        sleep_ms(1); /* another thread is moving a file, maybe this one, which must not get two places */
    }
    bool can_ask =
        is_stopped && is_in_real_shm(fd, &file_stat) && (file_stat.links == 0 || path_of_fd(fd, request->path));
    const char *backing = can_ask ? ask_for_place(place) : NULL;
    bool moved = false;
    if (backing) {
        int timeout_ms = flags & REQUEST_OPTIONAL ? 0 : EXEC_MS;
        drain_writes(timeout_ms);
        moved = move_to(fd, request->path, backing, timeout_ms);
        STORE(lifting_by, 0);
    }
    if (is_stopped) {
        thaw();
    }
    leave_place(place, moved);
    free_scratch(place, sizeof *place);
    return moved || !is_in_real_shm(fd, &file_stat);
}

/* Takes a new tensor's pages in pieces. A thread cannot be stopped inside one fallocate, and a whole batch can be more
 * than the memory that a move needs. Nobody else knows of the file yet, so a failure can give everything back. */
static bool allocate_in_pieces(int fd, off_t end)
{
    for (off_t at = 0; at < end; at += PIECE_BYTES) {
        if (syscall(SYS_fallocate, fd, KEEP_SIZE, at, end - at < PIECE_BYTES ? end - at : PIECE_BYTES) != 0) {
            int error = errno;
            syscall(SYS_ftruncate, fd, (off_t)0);
            errno = error;
            return false;
        }
    }
    return true;
}

/* False only when they do not fit. */
static bool take_pages(int fd, const struct file_stat *file_stat, off_t end, bool is_new_tensor)
{
    begin_shm_write();
    bool are_taken = is_new_tensor ? allocate_in_pieces(fd, end)
                                   : syscall(SYS_fallocate, fd, KEEP_SIZE, file_stat->size, end - file_stat->size) == 0;
    end_shm_write();
    STORE(last_backed_inode, are_taken && file_stat->size == 0 && end > SMALL_SEGMENT_BYTES ? file_stat->inode : 0);
    return are_taken || errno != ENOSPC;
}

bool has_its_pages(int fd, const struct file_stat *file_stat)
{
    return file_stat->inode == LOAD(last_backed_inode) && file_stat->allocated >= file_stat->size &&
           (sys_fcntl(fd, F_GETFL, 0) & O_ACCMODE) == O_RDWR;
}

/* Two workers that each see room for one segment would both take most of their pages and fail. Only a hint. */
static bool set_aside(struct shared_state *page, int64_t free_bytes, int64_t bytes)
{
    int64_t now = now_ms();
    if (now < LOAD(page->shm.left_until_ms) && LOAD(page->shm.left_bytes) < free_bytes) {
        free_bytes = LOAD(page->shm.left_bytes);
    }
    if (bytes > free_bytes) {
        return false;
    }
    STORE(page->shm.left_bytes, free_bytes - bytes);
    STORE(page->shm.left_until_ms, now + TAKING_MS);
    return true;
}

/* Open MPI touches little of a rank's segment, and the next rank gives up unless statvfs shows room for its own. */
static SLOW_PATH bool is_open_mpis(int fd)
{
    PATH_BUFFER(path);
    return path_of_fd(fd, path) && (strstr(path, "/vader_segment.") || strstr(path, "/sm_segment."));
}

/* A segment on its way to a new size. */
struct growth {
    int fd;
    const struct file_stat *file_stat;
    off_t end;
    int64_t bytes;
    int lift_flags;
    bool is_new_tensor;
    bool is_short_of_ram;
};

static void lift_segment(struct shared_state *page, const struct growth *growth)
{
    /* The limit is 0 until the supervisor has lifted a segment itself, and has told the user. */
    bool fits_in_ram = !growth->is_short_of_ram && growth->bytes <= LOAD(page->shm.lift_limit_bytes);
    if (!(growth->is_new_tensor && fits_in_ram && give_own_memory(growth->fd, growth->file_stat))) {
        lift(growth->fd, growth->bytes, growth->lift_flags);
    }
}

/* For a segment that /dev/shm seems to have room for. */
static void keep_segment(struct shared_state *page, const struct growth *growth, bool should_commit)
{
    if (growth->is_short_of_ram && lift(growth->fd, growth->bytes, growth->lift_flags | REQUEST_OPTIONAL)) {
        return; /* it has gone to a disk */
    }
    if (should_commit && !take_pages(growth->fd, growth->file_stat, growth->end, growth->is_new_tensor)) {
        lift_segment(page, growth);
    }
}

static void keep_segment_if_it_fits(struct shared_state *page, const struct growth *growth, bool takes_blocks)
{
    int64_t free_bytes = free_bytes_of_fd(growth->fd);
    bool wastes_little = is_newest_tensor(growth->file_stat) ||
                         (free_bytes <= LOAD(page->shm.commit_bytes) && !is_open_mpis(growth->fd));
    bool should_commit = !takes_blocks && wastes_little;
    bool is_promise = !takes_blocks && !should_commit;
    bool fits = growth->bytes <= free_bytes &&
                find_room(page, free_bytes, growth->end - growth->file_stat->size, is_promise) &&
                set_aside(page, free_bytes, growth->bytes);
    if (fits) {
        keep_segment(page, growth, should_commit);
        STORE(page->shm.left_until_ms, 0);
    } else {
        lift_segment(page, growth);
    }
}

/* tmpfs hands out pages as they are touched, and a touch that finds none is a SIGBUS in whichever process has the
 * segment mapped by then. So this is the last moment at which it can move. If it stays, it is promised its pages. It
 * takes them now, which guards against neighbours too, only where that wastes next to no RAM: torch fills its segments
 * at once, and a /dev/shm with little room has little to give. */
void prepare_segment(int fd, const struct file_stat *file_stat, off_t end, bool takes_blocks)
{
    struct shared_state *page = acting_page();
    struct growth growth = {.fd = fd, .file_stat = file_stat, .end = end, .bytes = end - file_stat->allocated};
    if (!page || growth.bytes <= 0 || (end <= file_stat->size && !takes_blocks)) {
        return;
    }
    int saved = errno;
    bool has_contents = file_stat->size > 0 && file_stat->allocated > 0;
    growth.lift_flags = (has_contents ? REQUEST_UNCHECKED : 0) | (takes_blocks ? 0 : REQUEST_SPARSE);
    growth.is_new_tensor = is_newest_tensor(file_stat) && file_stat->size == 0;
    growth.is_short_of_ram = growth.is_new_tensor && ADD(page->shm.budget, -growth.bytes) < 0;
    bool is_small_tensor = growth.is_new_tensor && !takes_blocks && growth.bytes <= SMALL_SEGMENT_BYTES;
    if (is_small_tensor && promised_bytes(page) == 0) {
        keep_segment(page, &growth, true);
    } else {
        keep_segment_if_it_fits(page, &growth, takes_blocks);
    }
    errno = saved;
}

/* A write would succeed, and leave a segment that was promised the room to die of a bus error. */
static SLOW_PATH void spare_promised_room(struct shared_state *page, int fd, const struct file_stat *file_stat,
                                          int64_t growth)
{
    static uint64_t last_refused_inode;
    int saved = errno;
    if (file_stat->inode != LOAD(last_refused_inode) && !find_room(page, free_bytes_of_fd(fd), growth, false) &&
        !lift(fd, growth, REQUEST_UNCHECKED)) {
        STORE(last_refused_inode, file_stat->inode);
    }
    errno = saved;
}

static bool may_grow(struct shared_state *page, int fd, const struct file_stat *file_stat, int64_t bytes)
{
    int64_t disk_bytes = free_bytes_of_fd(fd);
    bool is_in_ram = disk_bytes == INT64_MAX;
    return is_in_ram ? file_stat->allocated + bytes <= LOAD(page->shm.lift_limit_bytes)
                     : disk_bytes - bytes >= LOAD(page->shm.keep_free_bytes);
}

bool prepare_shm_write(int fd, enum file_kind kind, const struct file_stat *file_stat, off_t offset, size_t bytes)
{
    struct shared_state *page = acting_page();
    off_t end;
    if (!page || __builtin_add_overflow(offset, bytes, &end)) {
        return true;
    }
    if (kind == KIND_LIFTED) {
        return (bytes && end <= file_stat->size) || may_grow(page, fd, file_stat, (int64_t)(bytes & INT32_MAX));
    }
    if (offset > file_stat->size) { /* np.memmap sizes its file by writing the last byte */
        prepare_segment(fd, file_stat, end, false);
    } else if (end > file_stat->size && promised_bytes(page) > 0) {
        spare_promised_room(page, fd, file_stat, end - file_stat->size);
    }
    return true;
}

bool lift_full_file(int fd, int64_t need_bytes)
{
    int saved = errno;
    bool moved = lift(fd, need_bytes, REQUEST_UNCHECKED);
    errno = saved;
    return moved;
}

/* With no page free no size can fit, and a peer that opens the name before it is sized would pin it to /dev/shm. */
bool lift_at_birth(int fd)
{
    int saved = errno;
    bool moved = acting_page() && free_bytes_of_fd(fd) == 0 && lift(fd, 0, 0);
    errno = saved;
    return moved;
}
