#include "paging/redo.h"

#include <sys/socket.h>
#include <sys/sysmacros.h>

#include "paging/moved.h"
#include "paging/port.h"

#ifdef __x86_64__
#define CALL_GETRANDOM 318
#define CALL_COPY_FILE_RANGE 326
#else
#define CALL_GETRANDOM 278
#define CALL_COPY_FILE_RANGE 285
#endif
#define MEMORY_DEVICES 1 /* the major number of /dev/zero and /dev/urandom */
#define NO_ADDRESS (-1)

void redo_call(struct call *call)
{
    int saved = errno;
    const int64_t *given = call->arguments;
    if (call->number == SYS_mremap) {
        call->result =
            remap((uintptr_t)given[0], (size_t)given[1], (size_t)given[2], (int)given[3], (uintptr_t)given[4]);
    } else {
        long result = unfiltered_call(SYS_madvise, given[0], given[1], given[2], 0, 0);
        call->result = complete_advice((uintptr_t)given[0], (size_t)given[1], (int)given[2], result);
    }
    errno = saved;
}

/* Makes the call, and tells whether a stop cut it short. A register carries FINISHING meanwhile, and the mover adds 1
 * to that rather than begin another `finish_call` on top of this one. */
static long call_again(const struct call *call, bool *was_stopped)
{
    const int64_t *given = call->arguments;
#ifdef __x86_64__
    long result = call->number;
    register long r10 __asm__("r10") = given[3];
    register long r8 __asm__("r8") = given[4];
    register long r9 __asm__("r9") = given[5];
    register long sign __asm__("r12") = FINISHING;
    __asm__ volatile("syscall"
                     : "+a"(result), "+r"(sign)
                     : "D"(given[0]), "S"(given[1]), "d"(given[2]), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
#else
    register long x8 __asm__("x8") = call->number;
    register long result __asm__("x0") = given[0];
    register long x1 __asm__("x1") = given[1];
    register long x2 __asm__("x2") = given[2];
    register long x3 __asm__("x3") = given[3];
    register long x4 __asm__("x4") = given[4];
    register long x5 __asm__("x5") = given[5];
    register long sign __asm__("x20") = FINISHING;
    __asm__ volatile("svc 0"
                     : "+r"(result), "+r"(sign)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
#endif
    *was_stopped = sign != FINISHING;
    return result;
}

/* Transfers what `piece` still lacks after `skip` bytes, and adds that to `total`. True if it is then whole. */
static bool finish_piece(struct call piece, int address_at, int bytes_at, int64_t skip, int64_t *total)
{
    for (bool was_stopped = true; skip < piece.arguments[bytes_at]; *total += skip) {
        piece.arguments[bytes_at] -= skip;
        if (address_at != NO_ADDRESS) {
            piece.arguments[address_at] += skip;
        }
        skip = was_stopped ? call_again(&piece, &was_stopped) : 0;
        if (skip <= 0) {
            return false;
        }
    }
    return true;
}

/* `piece` is the call to make for each buffer, whose second and third arguments are filled in here. */
static void finish_vector(struct call piece, const struct iovec *buffers, size_t count, int64_t *total)
{
    int64_t skip = *total;
    for (size_t i = 0; i < count; i++) {
        piece.arguments[1] = (int64_t)buffers[i].iov_base;
        piece.arguments[2] = (int64_t)buffers[i].iov_len;
        if (!finish_piece(piece, 1, 2, skip, total)) {
            return;
        }
        skip = skip > piece.arguments[2] ? skip - piece.arguments[2] : 0;
    }
}

static bool is_blocking(int64_t fd, int64_t message_flags)
{
    return !(message_flags & MSG_DONTWAIT) && !(unfiltered_call(SYS_fcntl, fd, F_GETFL, 0, 0, 0) & O_NONBLOCK);
}

static bool waits_for_all(int64_t fd, int64_t flags)
{
    int type = 0;
    socklen_t bytes = sizeof type;
    unfiltered_call(SYS_getsockopt, fd, SOL_SOCKET, SO_TYPE, (long)&type, (long)&bytes);
    return (flags & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL && type == SOCK_STREAM && is_blocking(fd, flags);
}

/* A write to a regular file is short only for a reason of its own, such as a full disk. */
static bool writes_all(int64_t fd)
{
    struct stat status = {0};
    unfiltered_call(SYS_fstat, fd, (long)&status, 0, 0, 0);
    return !S_ISREG(status.st_mode) && is_blocking(fd, 0);
}

static bool reads_all(int64_t fd)
{
    struct stat status = {0};
    unfiltered_call(SYS_fstat, fd, (long)&status, 0, 0, 0);
    unsigned number = minor(status.st_rdev);
    bool is_endless = number == 5 || (number >= 7 && number <= 9); /* zero, full, random and urandom */
    return S_ISCHR(status.st_mode) && major(status.st_rdev) == MEMORY_DEVICES && is_endless;
}

void finish_call(struct call *call)
{
    const int64_t *given = call->arguments;
    int64_t fd = given[0];
    const struct msghdr *message = (const struct msghdr *)given[1];
    struct call piece = *call;
    switch (call->number) {
    case SYS_write:
    case SYS_read:
        if (call->number == SYS_write ? writes_all(fd) : reads_all(fd)) {
            finish_piece(piece, 1, 2, call->result, &call->result);
        }
        break;
    case SYS_writev:
    case SYS_readv:
        piece.number = call->number == SYS_writev ? SYS_write : SYS_read;
        if (call->number == SYS_writev ? writes_all(fd) : reads_all(fd)) {
            finish_vector(piece, (const struct iovec *)given[1], (size_t)given[2], &call->result);
        }
        break;
    case SYS_sendto:
    case SYS_recvfrom:
        piece.arguments[4] = piece.arguments[5] = 0;
        if (call->number == SYS_sendto ? is_blocking(fd, given[3]) : waits_for_all(fd, given[3])) {
            finish_piece(piece, 1, 2, call->result, &call->result);
        }
        break;
    case SYS_sendmsg:
    case SYS_recvmsg:
        piece = (struct call){call->number == SYS_sendmsg ? SYS_sendto : SYS_recvfrom, {fd, 0, 0, given[2]}, 0};
        if (call->number == SYS_sendmsg ? is_blocking(fd, given[2])
                                        : waits_for_all(fd, given[2]) && !message->msg_controllen) {
            finish_vector(piece, message->msg_iov, message->msg_iovlen, &call->result);
        }
        break;
    case CALL_GETRANDOM:
        finish_piece(piece, 0, 1, call->result, &call->result);
        break;
    case SYS_sendfile:
    case CALL_COPY_FILE_RANGE:
        if (is_blocking(fd, 0)) { /* the kernel has moved the offsets on */
            finish_piece(piece, NO_ADDRESS, call->number == SYS_sendfile ? 3 : 4, call->result, &call->result);
        }
        break;
    default:
        break;
    }
}
