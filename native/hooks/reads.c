/* Large reads. A thread cannot be stopped inside one read of a file, however much memory that fills. So a read that
 * could take a good part of the room that is left is made in pieces. */
#include <stdio.h>
#include <sys/uio.h>

#include "base/hooks.h"
#include "core/link.h"

#define PIECE_BYTES ((size_t)1 << 20)
#define READERS 32 /* that many may be reading at once */
#define LARGEST_READ_BYTES 0x7ffff000

static bool is_large(size_t bytes)
{
    struct shared_state *page = bytes > PIECE_BYTES ? acting_page() : NULL;
    return page && LOAD(page->paging.mover_pid) && bytes > (size_t)LOAD(page->paging.room_bytes) / READERS;
}

/* How many of `bytes` a regular file has from `offset` on; 0 for any other kind. Keeps errno. */
static size_t bytes_in_file(int fd, off_t offset, size_t bytes)
{
    int saved = errno;
    struct file_stat file_stat;
    bool has_more = offset >= 0 && stat_of_fd(fd, &file_stat) && S_ISREG(file_stat.mode) && file_stat.size > offset;
    errno = saved;
    size_t left = has_more ? (size_t)(file_stat.size - offset) : 0;
    return left < bytes ? left : bytes;
}

static ssize_t read_in_pieces(int fd, char *buffer, size_t bytes, off_t offset);

HOOK(ssize_t, pread64, (int fd, void *buffer, size_t bytes, off_t offset))
{
    if (is_large(bytes) && bytes_in_file(fd, offset, bytes) > PIECE_BYTES) {
        return read_in_pieces(fd, buffer, bytes, offset);
    }
    return IS_RESOLVED(pread64) ? REAL(pread64)(fd, buffer, bytes, offset)
                                : syscall(SYS_pread64, fd, buffer, bytes, offset);
}

static ssize_t read_in_pieces(int fd, char *buffer, size_t bytes, off_t offset)
{
    int saved = errno;
    size_t wanted = bytes < LARGEST_READ_BYTES ? bytes : LARGEST_READ_BYTES;
    size_t done = 0;
    while (done < wanted) {
        size_t piece = wanted - done < PIECE_BYTES ? wanted - done : PIECE_BYTES;
        ssize_t count = REAL(pread64)(fd, buffer + done, piece, offset + (off_t)done);
        if (count < 0 && done == 0) {
            return count;
        }
        done += count < 0 ? 0 : (size_t)count;
        if (count < (ssize_t)piece) {
            break;
        }
    }
    errno = saved;
    return (ssize_t)done;
}

HOOK(ssize_t, pread, (int fd, void *buffer, size_t bytes, off_t offset))
{
    return hook_pread64(fd, buffer, bytes, offset);
}

/* Moves the offset by `distance`, and returns where it was; -1 where there is none. Keeps errno. */
static off_t advance(int fd, off_t distance)
{
    int saved = errno;
    off_t offset = syscall(SYS_lseek, fd, distance, SEEK_CUR);
    errno = saved;
    return offset < 0 ? -1 : offset - distance;
}

/* The whole range is taken from the offset in one step, as one read would take it, since others may share that offset.
 */
HOOK(ssize_t, read, (int fd, void *buffer, size_t bytes))
{
    off_t wanted = (off_t)(bytes < LARGEST_READ_BYTES ? bytes : LARGEST_READ_BYTES);
    bool is_in_pieces = is_large(bytes) && bytes_in_file(fd, 0, bytes) > PIECE_BYTES;
    off_t offset = is_in_pieces ? advance(fd, wanted) : -1;
    if (offset < 0) {
        return IS_RESOLVED(read) ? REAL(read)(fd, buffer, bytes) : syscall(SYS_read, fd, buffer, bytes);
    }
    ssize_t count = read_in_pieces(fd, buffer, bytes, offset);
    if (count < wanted) {
        advance(fd, (count < 0 ? 0 : count) - wanted);
    }
    return count;
}

/* Only a vector of one buffer, which is how Python reads into an array at an offset. */
static bool is_one_large_buffer(const struct iovec *buffers, int count, off_t offset)
{
    return count == 1 && offset >= 0 && acting_page() && is_readable(buffers, sizeof *buffers) &&
           is_large(buffers->iov_len);
}

#define VECTOR_READS(suffix)                                                                                           \
    HOOK(ssize_t, preadv##suffix, (int fd, const struct iovec *buffers, int count, off_t offset))                      \
    {                                                                                                                  \
        return is_one_large_buffer(buffers, count, offset)                                                             \
                   ? hook_pread64(fd, buffers->iov_base, buffers->iov_len, offset)                                     \
                   : REAL(preadv##suffix)(fd, buffers, count, offset);                                                 \
    }

#define FLAGGED_READ(name)                                                                                             \
    HOOK(ssize_t, name, (int fd, const struct iovec *buffers, int count, off_t offset, int flags))                     \
    {                                                                                                                  \
        return !flags && is_one_large_buffer(buffers, count, offset)                                                   \
                   ? hook_pread64(fd, buffers->iov_base, buffers->iov_len, offset)                                     \
                   : REAL(name)(fd, buffers, count, offset, flags);                                                    \
    }

VECTOR_READS()
VECTOR_READS(64)
FLAGGED_READ(preadv2)
FLAGGED_READ(preadv64v2)

HOOK(size_t, fread, (void *buffer, size_t size, size_t count, FILE *stream))
{
    size_t bytes;
    if (__builtin_mul_overflow(size, count, &bytes) || !is_large(bytes)) {
        return REAL(fread)(buffer, size, count, stream);
    }
    size_t done = 0;
    flockfile(stream);
    for (bool is_whole = true; is_whole && done < bytes;) {
        size_t piece = bytes - done < PIECE_BYTES ? bytes - done : PIECE_BYTES;
        size_t got = REAL(fread)((char *)buffer + done, 1, piece, stream);
        is_whole = got == piece;
        done += got;
    }
    funlockfile(stream);
    return done / size;
}
