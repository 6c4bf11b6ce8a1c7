#include "paging/moved.h"

#include <signal.h>
#include <sys/mman.h>

#include "core/maps.h"
#include "paging/filter.h"
#include "paging/port.h"

#define NAME_START "/.elbowroom-memory-"
#define MOVE_TO_ADDRESS (MREMAP_MAYMOVE | MREMAP_FIXED)
#define FIXED_IF_FREE 0x100000 /* mmap, since Linux 4.17 */
#define PRIVATE_MEMORY (MAP_PRIVATE | MAP_ANONYMOUS)
#define SMALL_HOLE_BYTES (32 << 10)

/* What a mapping was before it was moved. The file's name tells: see supervisor/mover/store.py. */
struct origin {
    bool is_moved;
    uint64_t holder_pid; /* 0: it was anonymous memory */
    uint64_t holder_fd;
    uint64_t inode;
};

static struct origin origin_of(const struct mapping *mapping)
{
    char *name = strrchr(mapping->path, '/');
    if (!name || mapping->is_shared || strncmp(name, NAME_START, strlen(NAME_START))) {
        return (struct origin){0};
    }
    name += strlen(NAME_START);
    struct origin origin = {.is_moved = true};
    origin.holder_pid = read_number(&name, 10);
    origin.holder_fd = read_number(&name, 10);
    origin.inode = read_number(&name, 10);
    return origin;
}

static size_t whole_pages(size_t bytes)
{
    size_t page = (size_t)getpagesize();
    return (bytes + page - 1) / page * page;
}

static long map(uintptr_t start, size_t bytes, int protection, int flags, int fd, int64_t offset)
{
    long result = syscall(SYS_mmap, start, bytes, protection, flags, fd, offset);
    return result == -1 ? -errno : result;
}

/* Dropped pages of a mapped file show that file again. The mover keeps it open, and uses the same offsets. */
static long map_original(const struct mapping *piece, struct origin origin)
{
    char path[64];
    char *end = append_number(append_text(path, "/proc/"), origin.holder_pid);
    append_number(append_text(end, "/fd/"), origin.holder_fd);
    int fd = sys_open(AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK, 0);
    if (fd < 0) {
        return -EAGAIN;
    }
    struct file_stat file_stat;
    long result = -EAGAIN;
    if (stat_of_fd(fd, &file_stat) && file_stat.inode == origin.inode) {
        result =
            map(piece->start, piece->end - piece->start, piece->protection, MAP_PRIVATE | MAP_FIXED, fd, piece->offset);
    }
    sys_close(fd);
    return result;
}

/* A process may have only so many mappings, so small holes are only cleared, and so are all once there are too many. */
static long map_zeros(const struct mapping *piece, int advice)
{
    size_t bytes = piece->end - piece->start;
    bool can_clear = piece->protection & PROT_WRITE && advice != ADVICE_GUARD_INSTALL;
    bool is_too_costly = piece->is_cut && (bytes < SMALL_HOLE_BYTES || ADD(port.holes_left, -1) < 0);
    long result = can_clear && is_too_costly
                      ? -ENOMEM
                      : map(piece->start, bytes, piece->protection, PRIVATE_MEMORY | MAP_FIXED, -1, 0);
    if (!is_error(result) || !can_clear) {
        return result;
    }
    memset((void *)piece->start, 0, bytes);
    return 0;
}

/* Whether the job knows it as private memory that no file is behind. */
static bool is_anonymous(const struct mapping *piece, struct origin origin)
{
    return origin.is_moved ? !origin.holder_pid : !piece->file.inode && !piece->is_shared;
}

struct renewal {
    int advice;
    long error;
    bool has_moved;
    bool has_file;
};

static void renew_piece(const struct mapping *piece, void *context)
{
    struct renewal *renewal = context;
    struct origin origin = origin_of(piece);
    renewal->has_moved |= origin.is_moved;
    renewal->has_file |= !is_anonymous(piece, origin);
    /* MADV_FREE ends at the first mapping of a file. */
    if (!origin.is_moved || (renewal->has_file && renewal->advice == ADVICE_FREE)) {
        return;
    }
    long result = origin.holder_pid ? map_original(piece, origin) : map_zeros(piece, renewal->advice);
    if (is_error(result)) {
        renewal->error = result;
    }
}

/* Makes the moved parts of a range what they would be with their pages dropped. */
static struct renewal renew(uintptr_t start, size_t bytes, int advice)
{
    struct renewal renewal = {.advice = advice};
    if (!visit_mappings(start, start + whole_pages(bytes), renew_piece, &renewal)) {
        renewal.error = -EAGAIN;
    }
    return renewal;
}

static long advise(uintptr_t start, size_t bytes, int advice)
{
    return unfiltered_call(SYS_madvise, (long)start, (long)bytes, advice, 0, 0);
}

static long complete_drop(uintptr_t start, size_t bytes, long result)
{
    bool has_dropped = result == 0 || result == -ENOMEM; /* a hole in the range fails the call, but stops nothing */
    /* Only anonymous memory takes MADV_FREE, which makes it a quick test. */
    if (!has_dropped || advise(start, bytes, ADVICE_FREE) == 0) {
        return result;
    }
    long error = renew(start, bytes, MADV_DONTNEED).error;
    return error ? error : result;
}

/* MADV_FREE allows the pages to be dropped and to be kept, so it has done its work whatever became of them. */
static long complete_free(uintptr_t start, size_t bytes)
{
    struct renewal renewal = renew(start, bytes, ADVICE_FREE);
    long result = advise(start, bytes, ADVICE_FREE);
    return result == -EINVAL && renewal.has_moved && !renewal.has_file ? 0 : result;
}

long complete_advice(uintptr_t start, size_t bytes, int advice, long result)
{
    if (!LOAD(port.generation) || start % (size_t)getpagesize() || start + whole_pages(bytes) <= start) {
        return result;
    }
    if (advice == MADV_DONTNEED || advice == ADVICE_DONTNEED_LOCKED) {
        return complete_drop(start, bytes, result);
    }
    if (advice == ADVICE_FREE && result == -EINVAL) {
        return complete_free(start, bytes);
    }
    if (advice == ADVICE_GUARD_INSTALL && advise(start, 0, advice) == 0) { /* its pages are zeros once it is removed */
        long error = renew(start, bytes, advice).error;
        return error ? error : advise(start, bytes, advice);
    }
    return result;
}

/* What a range is made of. */
struct makeup {
    size_t bytes; /* mapped, of one protection, and anonymous as far as the job knows */
    int protection;
    int pieces;
    bool has_moved;
};

static void add_to_makeup(const struct mapping *piece, void *context)
{
    struct makeup *makeup = context;
    struct origin origin = origin_of(piece);
    if (makeup->pieces++ == 0) {
        makeup->protection = piece->protection;
    }
    if (is_anonymous(piece, origin) && piece->protection == makeup->protection) {
        makeup->bytes += piece->end - piece->start;
    }
    makeup->has_moved |= origin.is_moved;
}

struct journey {
    intptr_t distance;
    uintptr_t done_until;
    long error;
};

static void relocate_piece(const struct mapping *piece, void *context)
{
    struct journey *journey = context;
    if (journey->error) {
        return;
    }
    long bytes = (long)(piece->end - piece->start);
    long from = (long)piece->start;
    long result = unfiltered_call(SYS_mremap, from, bytes, bytes, MOVE_TO_ADDRESS, from + journey->distance);
    if (is_error(result)) {
        journey->error = result;
    } else {
        journey->done_until = piece->end;
    }
}

/* Moves the mappings of a range one by one, so no page is read or copied. */
static long relocate(uintptr_t start, size_t bytes, uintptr_t target)
{
    struct journey journey = {(intptr_t)(target - start), start, 0};
    visit_mappings(start, start + bytes, relocate_piece, &journey);
    ADD(port.generation, 1);
    if (journey.done_until != start && journey.done_until != start + bytes) {
        syscall(SYS_kill, syscall(SYS_getpid), SIGKILL); /* it is out of mappings, with its data in two places */
    }
    return journey.done_until == start ? -ENOMEM : 0;
}

static long remap_in_pieces(uintptr_t start, size_t old_bytes, size_t new_bytes, int flags, uintptr_t wanted,
                            int protection)
{
    bool is_fixed = flags & MREMAP_FIXED;
    if (!is_fixed &&
        !is_error(map(start + old_bytes, new_bytes - old_bytes, protection, PRIVATE_MEMORY | FIXED_IF_FREE, -1, 0))) {
        return (long)start;
    }
    if (!(flags & MREMAP_MAYMOVE)) {
        return is_fixed ? -EINVAL : -ENOMEM;
    }
    if (is_fixed && wanted < start + old_bytes && start < wanted + new_bytes) {
        return -EINVAL;
    }
    long target = map(is_fixed ? wanted : 0, new_bytes, protection, PRIVATE_MEMORY | (is_fixed ? MAP_FIXED : 0), -1, 0);
    if (is_error(target)) {
        return target;
    }
    size_t kept_bytes = old_bytes < new_bytes ? old_bytes : new_bytes;
    long error = relocate(start, kept_bytes, (uintptr_t)target);
    if (error) {
        syscall(SYS_munmap, target, new_bytes);
    } else if (kept_bytes < old_bytes) {
        syscall(SYS_munmap, start + kept_bytes, old_bytes - kept_bytes);
    }
    return error ? error : target;
}

static long remap_unless_moving(uintptr_t start, size_t old_bytes, size_t new_bytes, int flags, uintptr_t wanted)
{
    struct makeup makeup = {0};
    bool only_shrinks = new_bytes <= old_bytes && !(flags & ~MREMAP_MAYMOVE);
    bool is_invalid = start % (size_t)getpagesize() || !old_bytes || !new_bytes || start + old_bytes < start;
    if (LOAD(port.generation) && !only_shrinks && !is_invalid &&
        !visit_mappings(start, start + old_bytes, add_to_makeup, &makeup)) {
        return -ENOMEM;
    }
    /* What was moved and then dropped is anonymous again, but may still be several mappings, which mremap refuses. */
    bool is_plain = makeup.bytes == old_bytes && !(flags & ~MOVE_TO_ADDRESS);
    if (is_plain && (makeup.has_moved || makeup.pieces > 1)) {
        return remap_in_pieces(start, old_bytes, new_bytes, flags, wanted, makeup.protection);
    }
    if (makeup.has_moved) {
        return flags & ~MOVE_TO_ADDRESS ? -EINVAL : -EFAULT;
    }
    return unfiltered_call(SYS_mremap, (long)start, (long)old_bytes, (long)new_bytes, flags, (long)wanted);
}

static int32_t *enter_remap(void)
{
    for (int slot = 0;; slot = (slot + 1) % REMAP_SLOTS) {
        /* A slot can be that of a thread in the parent of a raw fork. */
        int32_t holder = LOAD(port.remapping[slot]);
        bool is_free = !holder || unfiltered_call(SYS_tgkill, syscall(SYS_getpid), holder, 0, 0, 0) == -ESRCH;
        if (is_free && SWAP_IF(port.remapping[slot], holder, thread_id())) {
            return &port.remapping[slot];
        }
    }
}

/* No signal handler and no move may meet the range while it is in two places. */
long remap(uintptr_t start, size_t old_bytes, size_t new_bytes, int flags, uintptr_t wanted)
{
    uint64_t all = UINT64_MAX;
    uint64_t mask;
    unfiltered_call(SYS_rt_sigprocmask, SIG_SETMASK, (long)&all, (long)&mask, sizeof mask, 0);
    int32_t *slot = enter_remap();
    long result = remap_unless_moving(start, whole_pages(old_bytes), whole_pages(new_bytes), flags, wanted);
    STORE(*slot, 0);
    unfiltered_call(SYS_rt_sigprocmask, SIG_SETMASK, (long)&mask, 0, sizeof mask, 0);
    return result;
}
