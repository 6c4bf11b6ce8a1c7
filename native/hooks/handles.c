/* Calls that make descriptors without opening a file by name, and so can meet only the limit on open files. */
#include <netdb.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/socket.h>

#include "base/hooks.h"
#include "core/rlimits.h"

#define MOST_PASSED_DESCRIPTORS 253 /* the kernel's SCM_MAX_FD */
#define RESOLVER_DESCRIPTORS 4

#define MAKES_DESCRIPTORS(name, parameters, ...)                                                                       \
    HOOK(int, name, parameters)                                                                                        \
    {                                                                                                                  \
        int result;                                                                                                    \
        RETRY_PAST_FILE_LIMIT((result = REAL(name)(__VA_ARGS__)) < 0);                                                 \
        return result;                                                                                                 \
    }

MAKES_DESCRIPTORS(dup, (int fd), fd)
MAKES_DESCRIPTORS(pipe, (int *ends), ends)
MAKES_DESCRIPTORS(pipe2, (int *ends, int flags), ends, flags)
MAKES_DESCRIPTORS(socket, (int domain, int type, int protocol), domain, type, protocol)
MAKES_DESCRIPTORS(socketpair, (int domain, int type, int protocol, int *ends), domain, type, protocol, ends)
/* The kernel takes the descriptor first, so after EMFILE the connection is still waiting. */
MAKES_DESCRIPTORS(accept, (int fd, void *address, socklen_t *length), fd, address, length)
MAKES_DESCRIPTORS(accept4, (int fd, void *address, socklen_t *length, int flags), fd, address, length, flags)
MAKES_DESCRIPTORS(epoll_create, (int size), size)
MAKES_DESCRIPTORS(epoll_create1, (int flags), flags)
MAKES_DESCRIPTORS(eventfd, (unsigned count, int flags), count, flags)
MAKES_DESCRIPTORS(signalfd, (int fd, const sigset_t *signals, int flags), fd, signals, flags)
MAKES_DESCRIPTORS(timerfd_create, (int clock, int flags), clock, flags)
MAKES_DESCRIPTORS(inotify_init, (void))
MAKES_DESCRIPTORS(inotify_init1, (int flags), flags)
MAKES_DESCRIPTORS(posix_openpt, (int flags), flags)

/* glibc has it since 2.27. On an older one, a program that looks for it finds ours. */
static int sys_memfd_create(const char *name, unsigned flags)
{
    return (int)syscall(SYS_memfd_create, name, flags);
}

HOOK(int, memfd_create, (const char *name, unsigned flags))
{
    int (*real)(const char *, unsigned) = REAL(memfd_create) ? REAL(memfd_create) : sys_memfd_create;
    int fd;
    RETRY_PAST_FILE_LIMIT((fd = real(name, flags)) < 0);
    return fd;
}

/* This is how Python and Rust duplicate a descriptor. The argument is passed on as glibc reads it, whatever it is. */
#define CONTROL(name)                                                                                                  \
    HOOK(int, name, (int fd, int command, ...))                                                                        \
    {                                                                                                                  \
        va_list rest;                                                                                                  \
        va_start(rest, command);                                                                                       \
        long argument = va_arg(rest, long);                                                                            \
        va_end(rest);                                                                                                  \
        if (!IS_RESOLVED(name)) {                                                                                      \
            return sys_fcntl(fd, command, argument);                                                                   \
        }                                                                                                              \
        int result;                                                                                                    \
        RETRY_PAST_FILE_LIMIT((result = REAL(name)(fd, command, argument)) < 0);                                       \
        return result;                                                                                                 \
    }

CONTROL(fcntl)
CONTROL(fcntl64)

/* How many descriptors this call could be handed. */
static int most_received(int fd, const struct msghdr *message)
{
    if (!can_raise_file_limit() || !is_readable(message, sizeof *message) || !message->msg_control ||
        message->msg_controllen < CMSG_LEN(sizeof(int))) {
        return 0;
    }
    int saved = errno;
    int domain;
    socklen_t size = sizeof domain;
    bool is_local = getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 && domain == AF_UNIX;
    errno = saved;
    size_t count = is_local ? (message->msg_controllen - CMSG_LEN(0)) / sizeof(int) : 0;
    return count < MOST_PASSED_DESCRIPTORS ? (int)count : MOST_PASSED_DESCRIPTORS;
}

/* It does not fail at the limit: it drops the descriptors that were sent, so the room has to be there before. */
HOOK(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags))
{
    int count = most_received(fd, message);
    struct loan loan = count ? lend_descriptors(count) : (struct loan){0};
    ssize_t result = REAL(recvmsg)(fd, message, flags);
    end_descriptor_loan(loan);
    return result;
}

/* Short of descriptors, it may say that the name is unknown. */
HOOK(int, getaddrinfo, (const char *host, const char *service, const struct addrinfo *hints, struct addrinfo **found))
{
    struct loan loan = lend_descriptors(RESOLVER_DESCRIPTORS);
    int result = REAL(getaddrinfo)(host, service, hints, found);
    end_descriptor_loan(loan);
    return result;
}
