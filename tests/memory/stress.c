/* Threads that check their memory, their registers and their system calls while the mover works on them.
 *
 *     stress FILE    runs until FILE exists, and prints "whole" */
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define CHECK(condition)                                                                                               \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            dprintf(1, "line %d: %s (errno %d)\n", __LINE__, #condition, errno);                                       \
            _exit(1);                                                                                                  \
        }                                                                                                              \
    } while (0)

static atomic_bool is_over;
static atomic_long signals_handled;
/* Once the mover itself is killed, a raw call fails, and one that was being stopped may end early. */
static bool mover_may_die;
/* On aarch64 the mover knows a call only if that was asleep just before the stop. */
#ifdef __aarch64__
#define MAY_END_EARLY true
#else
#define MAY_END_EARLY mover_may_die
#endif

static bool is_all(const unsigned char *bytes, size_t count, int value)
{
    return count == 0 || (bytes[0] == value && memcmp(bytes, bytes + 1, count - 1) == 0);
}

static unsigned char *fresh(size_t bytes, int value)
{
    unsigned char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return memset(start, value, bytes);
}

static void nap_ms(int duration_ms)
{
    CHECK(usleep((useconds_t)duration_ms * 1000) == 0);
}

static double now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

struct block {
    unsigned char *start;
    size_t bytes;
    int value;
};

/* Parent and child each write to the block, and neither may see the other's bytes. */
static void fork_over(struct block *block, bool is_raw)
{
    pid_t child = is_raw ? (pid_t)syscall(SYS_clone, SIGCHLD, 0L, 0L, 0L, 0L) : fork();
    CHECK(child >= 0);
    if (child == 0) {
        nap_ms(25);
        CHECK(is_all(block->start, block->bytes, block->value));
        memset(block->start, 0xfe, block->bytes);
        nap_ms(5);
        CHECK(is_all(block->start, block->bytes, 0xfe));
        _exit(0);
    }
    memset(block->start, ++block->value, block->bytes);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void *use_the_heap(void *seed_)
{
    unsigned seed = (unsigned)(uintptr_t)seed_;
    struct block blocks[24] = {0};
    while (!is_over) {
        struct block *block = &blocks[rand_r(&seed) % 24];
        size_t bytes = 1 + (size_t)rand_r(&seed) % (rand_r(&seed) % 6 ? 90000 : 3 * MIB);
        CHECK(is_all(block->start, block->bytes, block->value));
        int choice = rand_r(&seed) % 100;
        if (choice < 45) {
            free(block->start);
            block->start = calloc(1, bytes);
            CHECK(is_all(block->start, bytes, 0));
        } else if (choice < 95) {
            block->start = realloc(block->start, bytes);
            CHECK(is_all(block->start, bytes < block->bytes ? bytes : block->bytes, block->value));
        } else {
            choice < 97 ? (void)malloc_trim(0) : fork_over(block, choice == 99);
            continue;
        }
        *block = (struct block){block->start, bytes, 1 + rand_r(&seed) % 100};
        memset(block->start, block->value, bytes);
        nap_ms(rand_r(&seed) % 2);
    }
    return NULL;
}

static void *drop_and_remap(void *is_raw)
{
    while (!is_over) {
        unsigned char *start = fresh(5 * MIB, 7);
        nap_ms(40);
        long dropped =
            is_raw ? syscall(SYS_madvise, start + MIB, MIB, MADV_DONTNEED) : madvise(start + MIB, MIB, MADV_DONTNEED);
        CHECK(dropped == 0 ? is_all(start + MIB, MIB, 0) : is_raw && mover_may_die);
        CHECK(madvise(start + 3 * MIB, 65536, MADV_DONTNEED) == 0 && is_all(start + 3 * MIB, 65536, 0));
        CHECK(madvise(start + MIB, 65536, MADV_FREE) == 0);
        CHECK(munmap(start + 4 * MIB, MIB) == 0); /* what it grows back into must not show the old bytes */
        void *grown = is_raw ? (void *)syscall(SYS_mremap, start, 4 * MIB, 6 * MIB, MREMAP_MAYMOVE)
                             : mremap(start, 4 * MIB, 6 * MIB, MREMAP_MAYMOVE);
        CHECK(grown != MAP_FAILED || (is_raw && mover_may_die));
        start = grown == MAP_FAILED ? start : grown;
        CHECK(grown == MAP_FAILED || is_all(start + 4 * MIB, 2 * MIB, 0));
        CHECK(is_all(start, MIB, 7) && is_all(start + 2 * MIB, MIB, 7));
        munmap(start, grown == MAP_FAILED ? 4 * MIB : 6 * MIB);
    }
    return NULL;
}

static void *start_programs(void *unused)
{
    while (!is_over) {
        CHECK(system("exit 3") == 3 << 8);
        nap_ms(30);
    }
    return unused;
}

static void *add_vectors(void *unused)
{
    while (!is_over) {
        double sums[8] = {0};
        for (int round = 0; round < 2000000; round++) {
            for (int i = 0; i < 8; i++) {
                sums[i] += i + 0.5;
            }
        }
        for (int i = 0; i < 8; i++) {
            CHECK(sums[i] == 2000000 * (i + 0.5));
        }
        nap_ms(20);
    }
    return unused;
}

/* Its timeouts are longer than the time between two stops, and must still come, but not early. */
static void *time_out(void *unused)
{
    int events = epoll_create1(0);
    sigset_t never;
    sigemptyset(&never);
    sigaddset(&never, SIGUSR2);
    while (!is_over) {
        double began = now_s();
        int count = epoll_wait(events, &(struct epoll_event){0}, 1, 150);
        CHECK((count == 0 && now_s() - began >= 0.15) || MAY_END_EARLY);
        CHECK((sigtimedwait(&never, NULL, &(struct timespec){0, 2000000}) < 0 && errno == EAGAIN) || MAY_END_EARLY);
        CHECK(poll(NULL, 0, 30) == 0);
    }
    return unused;
}

/* The far end is slow, so most stops come in the middle of a transfer. */
static void *send_all(void *fd_)
{
    int fd = (int)(intptr_t)fd_;
    unsigned char *data = fresh(MIB, 0);
    for (int round = 0; !is_over; round++) {
        for (size_t at = 0; at < MIB; at += 4096) {
            memset(data + at, (int)(at / 4096 + (size_t)round) % 256, 4096);
        }
        struct iovec parts[] = {{data, 300000}, {data, 0}, {data + 300000, MIB - 300000}};
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
        ssize_t count = round % 4 == 0   ? write(fd, data, MIB)
                        : round % 4 == 1 ? writev(fd, parts, 3)
                        : round % 4 == 2 ? send(fd, data, MIB, 0)
                                         : sendmsg(fd, &message, 0);
        CHECK(count == MIB || (MAY_END_EARLY && count > 0));
        for (ssize_t more; count < (ssize_t)MIB; count += more) {
            CHECK((more = write(fd, data + count, MIB - (size_t)count)) > 0);
        }
    }
    close(fd);
    return NULL;
}

static void *receive_all(void *fd_)
{
    int fd = (int)(intptr_t)fd_;
    size_t bytes = MIB / 4;
    unsigned char *data = fresh(bytes, 0);
    for (size_t page = 0;; nap_ms(15)) {
        ssize_t count = recv(fd, data, bytes, MSG_WAITALL);
        if (count == 0) {
            return NULL;
        }
        CHECK(count == (ssize_t)bytes || (MAY_END_EARLY && count > 0));
        for (ssize_t more; count < (ssize_t)bytes; count += more) {
            CHECK((more = read(fd, data + count, bytes - (size_t)count)) > 0);
        }
        for (size_t at = 0; at < bytes; at += 4096, page++) {
            CHECK(is_all(data + at, 4096, (int)(page % 256 + page / 256) % 256));
        }
    }
}

static void count_signal(int number)
{
    (void)number;
    signals_handled++;
}

int main(int count, char **arguments)
{
    CHECK(count == 2);
    mover_may_die = getenv("MOVER_MAY_DIE");
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    struct {
        void *(*work)(void *);
        intptr_t argument;
        pthread_t thread;
    } workers[] = {
        {use_the_heap, 1}, {use_the_heap, 2}, {drop_and_remap, false}, {drop_and_remap, true}, {start_programs},
        {add_vectors},     {time_out},        {send_all, ends[0]},     {receive_all, ends[1]}};
    sigset_t all, mask;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &mask); /* the workers block every signal, as CUDA's threads do */
    for (size_t i = 0; i < sizeof workers / sizeof *workers; i++) {
        CHECK(pthread_create(&workers[i].thread, NULL, workers[i].work, (void *)workers[i].argument) == 0);
    }
    sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = count_signal}, NULL);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    dprintf(1, "started\n");
    long signals_sent = 0;
    for (; access(arguments[1], F_OK) != 0; nap_ms(2), signals_sent++) {
        CHECK(kill(getpid(), SIGRTMIN) == 0);
        pthread_sigmask(SIG_BLOCK, NULL, &mask);
        CHECK(!sigismember(&mask, SIGTERM));
    }
    is_over = true;
    for (size_t i = 0; i < sizeof workers / sizeof *workers; i++) {
        pthread_join(workers[i].thread, NULL);
    }
    CHECK(signals_handled == signals_sent);
    dprintf(1, "whole\n");
    return 0;
}
