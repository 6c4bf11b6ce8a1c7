#include "paging/agent.h"

#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "paging/filter.h"
#include "paging/port.h"

#define SHARE_FILES 0x400 /* clone */
#define ALL_CHILDREN 0x40000000
#define SET_DEATH_SIGNAL 1
#define MOVE_TO_ADDRESS (MREMAP_MAYMOVE | MREMAP_FIXED)

/* A message with room for one descriptor. */
struct packet {
    struct iovec data;
    struct msghdr header;
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control;
};

static void prepare_packet(struct packet *packet, void *data, size_t bytes)
{
    *packet = (struct packet){.data = {data, bytes}};
    packet->header.msg_iov = &packet->data;
    packet->header.msg_iovlen = 1;
    packet->header.msg_control = &packet->control;
    packet->header.msg_controllen = sizeof packet->control;
}

static int connect_to_mover(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path + 1, port.socket_name, sizeof port.socket_name);
    size_t length = offsetof(struct sockaddr_un, sun_path) + 1 + sizeof port.socket_name;
    int channel = sys_make_descriptor(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, 0);
    struct ucred peer;
    socklen_t peer_bytes = sizeof peer;
    bool is_connected = syscall(SYS_connect, channel, &address, length) == 0 &&
                        syscall(SYS_getsockopt, channel, SOL_SOCKET, SO_PEERCRED, &peer, &peer_bytes) == 0;
    /* Another user could have taken the name of a mover that has just died. */
    if (is_connected && (peer.uid == 0 || peer.uid == syscall(SYS_geteuid))) {
        return channel;
    }
    sys_close(channel);
    return -1;
}

/* False once the mover has hung up. `file` is the descriptor that came with the order, or -1. */
static bool receive_order(int channel, struct order *order, int *file)
{
    struct packet packet;
    prepare_packet(&packet, order, sizeof *order);
    long bytes = syscall(SYS_recvmsg, channel, &packet.header, MSG_CMSG_CLOEXEC);
    *file = -1;
    if (bytes > 0 && packet.header.msg_controllen >= CMSG_LEN(sizeof *file)) {
        memcpy(file, CMSG_DATA(&packet.control.header), sizeof *file);
    }
    return bytes > 0;
}

static void send_reply(int channel, int64_t result, int file)
{
    struct packet packet;
    prepare_packet(&packet, &result, sizeof result);
    packet.control.header.cmsg_len = CMSG_LEN(sizeof file);
    packet.control.header.cmsg_level = SOL_SOCKET;
    packet.control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&packet.control.header), &file, sizeof file);
    packet.header.msg_controllen = file < 0 ? 0 : sizeof packet.control;
    syscall(SYS_sendmsg, channel, &packet.header, MSG_NOSIGNAL);
}

/* The mapping is made elsewhere and put in place by one call, so that a failure leaves the memory as it was. */
static long place(const struct order *order, int file)
{
    long size = (long)order->bytes;
    long staged = syscall(SYS_mmap, 0L, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file, order->offset);
    if (staged == -1) {
        return -errno;
    }
    for (int64_t i = 0; i < order->count; i++) {
        uint64_t start = order->ranges[2 * i];
        memcpy((char *)staged + (start - order->start), (void *)start, order->ranges[2 * i + 1]);
    }
    long result = order->is_writable ? 0 : unfiltered_call(SYS_mprotect, staged, size, PROT_READ, 0, 0);
    unfiltered_call(SYS_madvise, staged, size, order->advice, 0, 0);
    for (int advice = 0; advice < 63 && !is_error(result); advice++) {
        result = order->marks >> advice & 1 ? unfiltered_call(SYS_madvise, staged, size, advice, 0, 0) : 0;
    }
    if (!is_error(result)) {
        result = unfiltered_call(SYS_mremap, staged, size, size, MOVE_TO_ADDRESS, (long)order->start);
    }
    if (is_error(result)) {
        syscall(SYS_munmap, staged, size);
        return result;
    }
    return 0;
}

static void advise_ranges(const struct order *order, int advice)
{
    for (int64_t i = 0; i < order->count; i++) {
        unfiltered_call(SYS_madvise, (long)order->ranges[2 * i], (long)order->ranges[2 * i + 1], advice, 0, 0);
    }
}

/* Makes a child that only waits to be killed, and that the job never hears of. The order's ranges are left out of it,
 * since a fork copies pinned pages, and there is room for only some of them. */
static long fork_idle_child(const struct order *order)
{
    advise_ranges(order, MADV_DONTFORK);
    long child = unfiltered_call(SYS_clone, SHARE_FILES, 0, 0, 0, 0);
    if (child == 0) {
        unfiltered_call(SYS_prctl, SET_DEATH_SIGNAL, SIGKILL, 0, 0, 0);
        for (;;) {
            unfiltered_call(SYS_ppoll, 0, 0, 0, 0, 0);
        }
    }
    advise_ranges(order, MADV_DOFORK);
    return child;
}

static void end_child(long *child)
{
    if (*child > 0) {
        unfiltered_call(SYS_kill, *child, SIGKILL, 0, 0, 0);
        unfiltered_call(SYS_wait4, *child, 0, ALL_CHILDREN, 0, 0);
    }
    *child = 0;
}

static void send_filter(int channel)
{
    long result = install_filter();
    int listener = is_error(result) || result == ALREADY_FILTERED ? -1 : (int)result;
    send_reply(channel, is_error(result) ? result : 0, listener);
    if (listener >= 0) {
        sys_close(listener);
    }
}

void serve_mover(struct order *order)
{
    int saved = errno;
    int channel = connect_to_mover();
    int file;
    long child = 0;
    while (channel >= 0 && receive_order(channel, order, &file)) {
        end_child(&child);
        switch (order->kind) {
        case ORDER_FILTER:
            send_filter(channel);
            break;
        case ORDER_PLACE:
            send_reply(channel, place(order, file), -1);
            break;
        case ORDER_FORK:
            child = fork_idle_child(order);
            send_reply(channel, child, -1);
            break;
        case ORDER_ADVISE:
            advise_ranges(order, (int)order->advice);
            send_reply(channel, 0, -1);
            break;
        default:
            send_reply(channel, -EINVAL, -1);
        }
        if (file >= 0) {
            sys_close(file);
        }
    }
    end_child(&child);
    if (channel >= 0) {
        sys_close(channel);
    }
    errno = saved;
    STORE(port.is_busy, 0);
}
