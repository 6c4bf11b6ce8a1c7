/* stdio calls write from inside glibc, where no preload library is asked. It does so through a table of functions,
 * and we replace that one entry. The table is a glibc internal, so it is left alone unless it looks as expected. */
#include "hooks/streams.h"

#include <stdio.h>

#include "base/hooks.h"
#include "base/patch.h"
#include "core/link.h"
#include "write/transfer.h"

#define WRITE_SLOT 15
#define ERROR_SEEN 0x20
#define NOT_CANCELLABLE 2

static ssize_t (*libc_stream_write)(FILE *stream, const void *data, ssize_t bytes);
static function libc_write;

static ssize_t uncancellable_write(int fd, const void *data, size_t bytes)
{
    return syscall(SYS_write, fd, data, bytes);
}

/* What glibc's own does, with a write that holds. */
static ssize_t stream_write(FILE *stream, const void *data, ssize_t bytes)
{
    if (!guard_page()) {
        return libc_stream_write(stream, data, bytes);
    }
    ssize_t done = 0;
    while (done < bytes) {
        struct transfer transfer = {
            .call = "write",
            .fd = stream->_fileno,
            .bytes = (size_t)(bytes - done),
            .offset = AT_FILE_POSITION,
            .attempt = attempt_write,
            .rewind = rewind_output,
            .real = stream->_flags2 & NOT_CANCELLABLE ? (function)uncancellable_write : libc_write,
            .data = (const char *)data + done,
        };
        ssize_t count = finish_transfer(&transfer, NOT_TRIED, errno);
        if (count < 0) {
            stream->_flags |= ERROR_SEEN;
            break;
        }
        done += count;
    }
    if (stream->_offset >= 0) {
        stream->_offset += done;
    }
    return done;
}

void take_over_stdio(void)
{
    static const char *const tables[] = {"_IO_file_jumps", "_IO_wfile_jumps"};
    libc_stream_write = (__typeof__(libc_stream_write))find_next("_IO_file_write");
    libc_write = find_next("__write");
    uintptr_t *slots[2];
    size_t count = 0;
    for (size_t i = 0; libc_stream_write && libc_write && i < sizeof tables / sizeof *tables; i++) {
        uintptr_t *table = (uintptr_t *)find_next(tables[i]);
        if (table && table[WRITE_SLOT] == (uintptr_t)libc_stream_write) {
            slots[count++] = &table[WRITE_SLOT];
        }
    }
    patch_words(slots, count, (uintptr_t)stream_write);
}
