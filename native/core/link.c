#include "core/link.h"

#include <poll.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

#define STRANGER_MS 1000
#define UNMAPPED_UID 65534 /* what every user looks like whom a user namespace has no number for */

struct shared_state *attached_page;
struct sandbox sandbox;

static struct sockaddr_un address = {.sun_family = AF_UNIX};
static socklen_t address_length;
static pid_t memory_owner;
static char bytecode_prefix[256];

void claim_memory(void)
{
    memory_owner = (pid_t)syscall(SYS_getpid);
}

bool is_borrowing_memory(void)
{
    return syscall(SYS_getpid) != memory_owner;
}

void wait_out_pause(void)
{
    struct shared_state *page = guard_page();
    if (page && LOAD(page->pause.paused_until_ms)) {
        int saved = errno;
        /* The longer the pause, the fewer looks, so that many waiting threads leave the remedy a core. */
        for (int waited_ms = 0, step_ms; now_ms() < LOAD(page->pause.paused_until_ms); waited_ms += step_ms) {
            step_ms = waited_ms < 400 ? 1 + waited_ms / 4 : 100;
            sleep_ms(step_ms);
        }
        errno = saved;
    }
}

bool begin_write(int64_t *ticket)
{
    struct shared_state *page = guard_page();
    *ticket = NO_TICKET;
    if (!page || !LOAD(page->can_move)) {
        return true;
    }
    /* Counted first: either this call sees the pause, or the supervisor sees this call. */
    *ticket = __atomic_add_fetch(&page->pause.writes_under_way, 1, __ATOMIC_SEQ_CST) >> 32;
    int64_t paused_until_ms = __atomic_load_n(&page->pause.paused_until_ms, __ATOMIC_SEQ_CST);
    if (!paused_until_ms || now_ms() >= paused_until_ms) {
        return true;
    }
    end_write(*ticket);
    wait_out_pause();
    return false;
}

void end_write(int64_t ticket)
{
    struct shared_state *page = ticket == NO_TICKET ? NULL : guard_page();
    while (page) {
        int64_t state = LOAD(page->pause.writes_under_way);
        if (state >> 32 != ticket || !(uint32_t)state || SWAP_IF(page->pause.writes_under_way, state, state - 1)) {
            return;
        }
    }
}

bool is_bytecode_cache(const char *path)
{
    size_t length = strlen(bytecode_prefix);
    bool under_prefix = length > 1 && !strncmp(path, bytecode_prefix, length) && (path[length] == '/' || !path[length]);
    return under_prefix || strstr(path, "/__pycache__");
}

static int connect_to_anyone(uid_t *listener)
{
    int channel = sys_make_descriptor(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, 0);
    if (channel < 0) {
        return -1;
    }
    long result;
    int tries = 0;
    while ((result = syscall(SYS_connect, channel, &address, address_length)) != 0 && errno == EAGAIN && tries++ < 5) {
        sleep_ms(20); /* its backlog is full; older kernels allow only 128 */
    }
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (result != 0 || getsockopt(channel, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
        sys_close(channel);
        return -1;
    }
    *listener = peer.uid;
    return channel;
}

int channel_open(void)
{
    static int has_been_seen;
    uid_t listener;
    int channel = connect_to_anyone(&listener);
    if (channel < 0 || listener == geteuid()) {
        return channel;
    }
    /* Anyone can take an abstract name once its owner has died, so nothing is sent. If it is the job that has changed
     * its user, the supervisor hangs up once it has seen who we are, and tells the user. */
    if (SWAP_IF(has_been_seen, 0, 1)) {
        char nothing[2];
        syscall(SYS_shutdown, channel, SHUT_WR);
        channel_receive(channel, nothing, sizeof nothing, STRANGER_MS);
    }
    sys_close(channel);
    return -1;
}

bool channel_send(int channel, struct request *request, enum request_type type)
{
    request->type = (int32_t)type;
    request->flags |=
        (sandbox.has_no_links ? REQUEST_NO_LINKS : 0) | (sandbox.has_other_paths ? REQUEST_OTHER_PATHS : 0);
    size_t size = offsetof(struct request, path) + strlen(request->path);
    return syscall(SYS_sendto, channel, request, size, MSG_NOSIGNAL, NULL, 0) >= 0;
}

ssize_t channel_receive(int channel, char *answer, size_t size, int timeout_ms)
{
    struct pollfd waiting = {.fd = channel, .events = POLLIN};
    struct timespec timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000000L};
    if (syscall(SYS_ppoll, &waiting, 1L, &timeout, NULL, 0L) <= 0) {
        return 0;
    }
    ssize_t length = syscall(SYS_recvfrom, channel, answer, size - 1, 0, NULL, NULL);
    if (length <= 0) {
        return length < 0 && errno == EAGAIN ? 0 : -1;
    }
    answer[length] = '\0';
    return length;
}

ssize_t channel_await(struct shared_state *page, int channel, char *answer, size_t size)
{
    int64_t deadline_ms = now_ms() + ANSWER_MS;
    while (!LOAD(page->silent)) {
        ssize_t length = channel_receive(channel, answer, size, 100);
        if (length != 0) {
            return length;
        }
        if (now_ms() >= deadline_ms) {
            STORE(page->silent, 1);
        }
    }
    return 0;
}

struct welcome {
    char answer; /* 0 when none came in time */
    int pid;
    int page_fd;
};

static void receive_welcome(int channel, struct welcome *welcome)
{
    char text[24] = "";
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control;
    struct iovec part = {text, sizeof text - 1};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    struct pollfd waiting = {.fd = channel, .events = POLLIN};
    struct timespec timeout = {ANSWER_MS / 1000, 0}; /* the kernel counts it down */
    long ready;
    while ((ready = syscall(SYS_ppoll, &waiting, 1L, &timeout, NULL, 0L)) < 0 && errno == EINTR) {
    }
    if (ready == 0) {
        welcome->answer = 0;
    } else if (syscall(SYS_recvmsg, channel, &message, MSG_CMSG_CLOEXEC) > 0) {
        welcome->answer = text[0];
        welcome->pid = number_in(text + 1);
        if (message.msg_controllen >= CMSG_LEN(sizeof(int)) && control.header.cmsg_type == SCM_RIGHTS) {
            memcpy(&welcome->page_fd, CMSG_DATA(&control.header), sizeof(int));
        }
    }
}

/* The caller closes `page_fd`. */
static struct welcome knock(void)
{
    struct welcome welcome = {ANSWER_FAIL, 0, -1};
    struct request *request = take_scratch(sizeof *request);
    int channel = request ? channel_open() : -1;
    if (channel >= 0) {
        /* With no number of our own, any user would pass for us, and could hand us a page of their making. */
        bool is_unchecked = geteuid() == UNMAPPED_UID;
        request->flags = is_unchecked ? REQUEST_UNCHECKED : 0;
        if (channel_send(channel, request, REQUEST_ATTACH)) {
            receive_welcome(channel, &welcome);
        }
        welcome.answer = is_unchecked && welcome.answer ? ANSWER_FAIL : welcome.answer;
        sys_close(channel);
    }
    if (request) {
        free_scratch(request, sizeof *request);
    }
    return welcome;
}

static uint64_t known_pids; /* our own id in the upper half, so that a fork is noticed */

static void note_outer_pid(int pid)
{
    STORE(known_pids, (uint64_t)syscall(SYS_getpid) << 32 | (uint32_t)(pid > 0 ? pid : 0));
}

int64_t outer_pid(void)
{
    int64_t pid = syscall(SYS_getpid);
    if (!sandbox.has_other_pids) {
        return pid;
    }
    uint64_t known;
    while ((int64_t)((known = LOAD(known_pids)) >> 32) != pid) {
        int saved = errno;
        struct shared_state *page = guard_page();
        struct welcome welcome = page && !LOAD(page->silent) ? knock() : (struct welcome){ANSWER_FAIL, 0, -1};
        if (!welcome.answer) {
            STORE(page->silent, 1);
        }
        if (welcome.page_fd >= 0) {
            sys_close(welcome.page_fd);
        }
        note_outer_pid(welcome.pid);
        errno = saved;
    }
    return (uint32_t)known;
}

static struct shared_state *if_ours(struct shared_state *page, const char *socket_name)
{
    bool is_ours = page != MAP_FAILED && page->version == PROTOCOL_VERSION &&
                   !strncmp(page->socket_name, socket_name, sizeof page->socket_name);
    return is_ours ? page : NULL;
}

/* Closes `fd`. */
static struct shared_state *map_descriptor(int fd)
{
    if (fd < 0) {
        return MAP_FAILED;
    }
    struct shared_state *page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    sys_close(fd);
    return page;
}

/* `path` is in /proc, or else the number of a System V segment. By now either may be someone else's: the name tells. */
static struct shared_state *map_page(const char *socket_name, const char *path)
{
    struct shared_state *page = MAP_FAILED;
    char text[160] = "";
    struct shmid_ds segment;
    if (path[0] != '/') {
        int id = number_in(path);
        if (shmctl(id, IPC_STAT, &segment) == 0 && segment.shm_perm.cuid == geteuid() &&
            segment.shm_segsz == sizeof *page) {
            page = shmat(id, NULL, 0);
        }
    } else if (sys_readlink(AT_FDCWD, path, text, sizeof text - 1) > 0 && strstr(text, socket_name)) {
        page = map_descriptor(sys_open(AT_FDCWD, path, O_RDWR | O_CLOEXEC, 0));
    }
    return if_ours(page, socket_name);
}

static bool has_pids_of_proc(void)
{
    char text[16] = "";
    return sys_readlink(AT_FDCWD, "/proc/self", text, sizeof text - 1) > 0 && number_in(text) == syscall(SYS_getpid);
}

/* `page` is NULL if its path led nowhere. */
static struct shared_state *enter_from_sandbox(struct shared_state *page, const char *socket_name)
{
    struct welcome welcome = knock();
    bool is_welcome = welcome.answer == ANSWER_WELCOME || welcome.answer == ANSWER_HOLDS_ONLY;
    if (!welcome.answer) {
        unsetenv("ELBOWROOM_SOCKET"); /* or every program that this one starts would wait as long */
    }
    sandbox = (struct sandbox){.has_no_links = !page,
                               .has_other_pids = welcome.pid != syscall(SYS_getpid),
                               .has_other_paths = welcome.answer == ANSWER_HOLDS_ONLY};
    note_outer_pid(welcome.pid);
    if (is_welcome && !page) {
        return if_ours(map_descriptor(welcome.page_fd), socket_name);
    }
    if (welcome.page_fd >= 0) {
        sys_close(welcome.page_fd);
    }
    return is_welcome ? page : NULL;
}

struct shared_state *find_supervisor(const char *socket_name, const char *page_path)
{
    if (!has_glibc() || !socket_name || !page_path || strlen(socket_name) + 2 > sizeof address.sun_path) {
        return NULL;
    }
    address_length = (socklen_t)(append_text(address.sun_path + 1, socket_name) - (char *)&address);
    sandbox = (struct sandbox){0};
    struct shared_state *page = map_page(socket_name, page_path);
    if (!page || !has_pids_of_proc()) {
        page = enter_from_sandbox(page, socket_name);
    }
    const char *prefix = getenv("PYTHONPYCACHEPREFIX");
    if (prefix && strlen(prefix) < sizeof bytecode_prefix) {
        append_text(bytecode_prefix, prefix);
    }
    return page;
}
