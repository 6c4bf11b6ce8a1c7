#include "write/remote.h"

#include <signal.h>

#include "core/link.h"

#define MARGIN_BYTES (64LL << 20)
#define WRITERS 8 /* other ranks are likely to have as much unflushed as this one */
#define RECHECK_MS 100
#define RECHECK_BYTES (8LL << 20)
#define PART_BYTES (16U << 20)
#define PIECE_BYTES (32U << 10) /* fits in one request, on any server */
#define SMALLEST_BLOCK_BYTES 512
#define MOST_FLUSHES 64
#define MOST_IN_ONE_CALL 0x7fff0000 /* the kernel stops a page short of 2 GiB */
#define LEDGERS 256

/* Estimates, shared by descriptors with the same remainder. A wrong one costs a flush or a hold, never data. */
static struct ledger {
    int fd;
    int64_t checked_ms;
    int64_t free_bytes;
    int64_t bytes_since_check;
    int64_t unflushed_bytes;
} ledgers[LEDGERS];

/* Object stores behind FUSE claim endless room and must stay out of this: on some, a flush ends the upload. */
static struct quota *quota_of(struct shared_state *page, enum file_kind kind, uint64_t device)
{
    for (int i = 0; kind == KIND_NETWORK && i < QUOTA_SLOTS; i++) {
        struct quota *quota = &page->remote.quotas[i];
        if (!LOAD(quota->device)) {
            (void)SWAP_IF(quota->device, 0, device);
        }
        if (LOAD(quota->device) == device) {
            return quota;
        }
    }
    return NULL;
}

static int64_t room_of(int fd, struct quota *quota)
{
    struct ledger *ledger = &ledgers[fd % LEDGERS];
    int64_t now = now_ms();
    if (LOAD(ledger->bytes_since_check) > RECHECK_BYTES || now - LOAD(ledger->checked_ms) > RECHECK_MS ||
        LOAD(ledger->fd) != fd) {
        STORE(ledger->fd, fd);
        STORE(ledger->checked_ms, now);
        STORE(ledger->bytes_since_check, 0);
        STORE(ledger->free_bytes, free_bytes_of_fd(fd));
    }
    int64_t free_bytes = LOAD(ledger->free_bytes);
    int64_t left_bytes = quota ? LOAD(quota->left_bytes) : INT64_MAX;
    return left_bytes < free_bytes ? left_bytes : free_bytes;
}

static bool is_room_short(int fd, int64_t room_bytes, int64_t bytes)
{
    return bytes > (room_bytes - MARGIN_BYTES) / WRITERS - LOAD(ledgers[fd % LEDGERS].unflushed_bytes);
}

static void spend(int fd, struct quota *quota, int64_t bytes)
{
    bytes = bytes < 1LL << 40 ? bytes : 1LL << 40;
    ADD(ledgers[fd % LEDGERS].bytes_since_check, bytes);
    if (quota) {
        ADD(quota->left_bytes, -bytes);
    }
}

static bool flush(int fd)
{
    STORE(ledgers[fd % LEDGERS].unflushed_bytes, 0);
    return syscall(SYS_fdatasync, fd) == 0;
}

static bool cannot_flush(int error)
{
    return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP;
}

/* Writers that share a descriptor share its error too, and one must not take the other's. NULL: no lock was had. */
static int32_t *lock_file(struct shared_state *page, int fd)
{
    struct file_stat file_stat;
    if (!stat_of_fd(fd, &file_stat)) {
        return NULL;
    }
    int32_t *lock = &page->remote.flush_locks[file_stat.inode % FLUSH_LOCKS];
    int32_t self = thread_id();
    int64_t wait_ms = LOAD(page->holds.wait_ms);
    int64_t deadline_ms = now_ms() + (wait_ms >= 0 && wait_ms < 60000 ? wait_ms + ANSWER_MS : 60000);
    for (;;) {
        int32_t owner = LOAD(*lock);
        if (owner == self) {
            return NULL; /* a signal handler has interrupted the owner */
        }
        /* An owner that is stopped, or dead but not yet reaped, must cost one wait and not one for each write. */
        bool is_free = !owner || now_ms() > deadline_ms || (kill(owner, 0) != 0 && errno == ESRCH);
        if (is_free && SWAP_IF(*lock, owner, self)) {
            return lock;
        }
        sleep_ms(1);
    }
}

/* After a write of our own, with all earlier ones known to have landed: the first error, or 0. One loss can fail
 * several flushes, and none of them must be left for the next write, or `*is_drained` is false. */
static int flush_own(int fd, bool *is_drained)
{
    int error = flush(fd) ? 0 : errno;
    *is_drained = !error;
    for (int i = 0; !*is_drained && i < MOST_FLUSHES; i++) {
        *is_drained = flush(fd);
    }
    return error;
}

/* Linux 6.12 caches a write in folios as large as itself. One that takes several requests and is refused fails flush
 * after flush, and to write to it again can loop in the kernel for minutes. Copies go through small pipes anyway. */
static ssize_t attempt_in_pieces(const struct transfer *part, size_t done)
{
    struct transfer piece = *part;
    size_t at = done;
    do {
        piece.bytes = part->bytes - at > PIECE_BYTES && !part->may_be_short ? at + PIECE_BYTES : part->bytes;
        ssize_t count = piece.attempt(&piece, at);
        if (count <= 0) {
            return at > done ? (ssize_t)(at - done) : count;
        }
        at += (size_t)count;
    } while (at == piece.bytes && at < part->bytes);
    return (ssize_t)(at - done);
}

/* The kernel splits a large write into several requests. When one of them reports the loss of the one before, it
 * drops that error and returns a short count. So a short count is not believed: those bytes are written again, as a
 * write of their own, until the count is whole or an error shows. */
static ssize_t attempt_in_place(struct transfer *part, size_t done, bool *is_own_error)
{
    for (;;) {
        ssize_t count = attempt_in_pieces(part, done);
        int write_error = errno;
        /* The data of a flush that failed is gone, so the write is tried again, from the caller's own buffer. */
        int error = flush_own(part->fd, is_own_error);
        if (count <= 0) {
            errno = write_error;
            return count;
        }
        if (!error && done + (size_t)count == part->bytes) {
            return count;
        }
        bool is_taken_back = part->rewind(part, (size_t)count);
        *is_own_error &= is_taken_back;
        if (!error && !is_taken_back && part->may_be_short) {
            return count;
        }
        if (error || !is_taken_back) {
            errno = error ? error : ENOSPC;
            return -1;
        }
        part->bytes = done + (size_t)count;
    }
}

/* An append cannot be written over. But a server stores a single piece from its start to the end of some block, so the
 * file's length tells how much of it landed, and the rest can follow. A client that has the file to itself (an
 * NFS 4 delegation) shows the whole length instead; then just this write is cut off again. Any other length may hold
 * another writer's bytes, and leaves the error to the job. */
static ssize_t attempt_append(const struct transfer *part, size_t done, bool *is_own_error)
{
    struct file_stat before;
    struct file_stat after;
    int64_t wanted = (int64_t)(part->bytes - done);
    bool is_known = fresh_stat_of_fd(part->fd, &before);
    ssize_t count = attempt_in_pieces(part, done);
    int write_error = count < 0 ? errno : ENOSPC;
    int error = flush_own(part->fd, is_own_error);
    if (!error && count == wanted) {
        return count;
    }
    int64_t landed = is_known && fresh_stat_of_fd(part->fd, &after) ? after.size - before.size : -1;
    if (error && landed == wanted && syscall(SYS_ftruncate, part->fd, before.size) == 0) {
        landed = 0;
    }
    bool is_start = landed > 0 && landed < wanted && wanted <= PIECE_BYTES &&
                    (after.size % SMALLEST_BLOCK_BYTES == 0 || (!error && landed == count));
    *is_own_error &= is_start || landed == 0;
    errno = error ? error : write_error;
    return is_start && *is_own_error ? landed : -1;
}

static ssize_t attempt_between_flushes(const struct transfer *transfer, size_t done, int64_t room_bytes,
                                       bool *is_own_error)
{
    if (!flush(transfer->fd)) {
        return cannot_flush(errno) ? transfer->attempt(transfer, done) : -1;
    }
    bool appends = !transfer->may_be_short && !transfer->rewind(transfer, 0);
    size_t most = appends && room_bytes < WRITERS * (int64_t)PART_BYTES ? PIECE_BYTES : PART_BYTES;
    struct transfer part = *transfer;
    part.bytes = transfer->bytes - done > most ? done + most : transfer->bytes;
    return appends ? attempt_append(&part, done, is_own_error) : attempt_in_place(&part, done, is_own_error);
}

/* Whether a short count may hide a loss. Under a quota statfs shows room, so one with no other reason is enough. */
static bool is_suspect(const struct transfer *transfer, size_t wanted, ssize_t count)
{
    if (count <= 0 || (size_t)count >= wanted) {
        return false;
    }
    bool has_reason = transfer->may_be_short || count >= MOST_IN_ONE_CALL;
    return !has_reason || free_bytes_of_fd(transfer->fd) < MARGIN_BYTES;
}

ssize_t attempt_remote(const struct transfer *transfer, size_t done, enum file_kind kind, uint64_t device, bool is_held,
                       bool *is_own_error)
{
    struct shared_state *page = acting_page();
    if (!page) {
        return transfer->attempt(transfer, done);
    }
    size_t rest = transfer->bytes - done;
    int64_t bytes = transfer->may_be_short && rest > MARGIN_BYTES ? MARGIN_BYTES : (int64_t)rest & INT64_MAX;
    struct quota *quota = quota_of(page, kind, device);
    int64_t room_bytes = is_held ? 0 : room_of(transfer->fd, quota);
    if (!is_room_short(transfer->fd, room_bytes, bytes)) {
        spend(transfer->fd, quota, bytes);
        ADD(ledgers[transfer->fd % LEDGERS].unflushed_bytes, bytes < 1LL << 40 ? bytes : 0);
        ssize_t count = transfer->attempt(transfer, done);
        if (!is_suspect(transfer, rest, count) || !transfer->rewind(transfer, (size_t)count)) {
            return count;
        }
    }
    int32_t *lock = lock_file(page, transfer->fd);
    if (!lock) {
        return transfer->attempt(transfer, done);
    }
    ssize_t count = attempt_between_flushes(transfer, done, room_bytes, is_own_error);
    (void)SWAP_IF(*lock, thread_id(), 0);
    spend(transfer->fd, quota, count > 0 ? count : 0);
    return count;
}

int flush_if_short(int fd, enum file_kind kind, uint64_t device, int64_t bytes, bool is_held)
{
    struct shared_state *page = acting_page();
    struct quota *quota = page ? quota_of(page, kind, device) : NULL;
    bool is_short = page && (is_held || is_room_short(fd, room_of(fd, quota), bytes));
    spend(fd, is_held ? NULL : quota, bytes);
    int32_t *lock = is_short ? lock_file(page, fd) : NULL;
    if (!lock) {
        return 0;
    }
    int flushed = flush(fd) ? 1 : cannot_flush(errno) ? 0 : -1;
    (void)SWAP_IF(*lock, thread_id(), 0);
    return flushed;
}
