#include "gpu/gate.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MOST_THREADS 1024
#define POLL_US 500
#define RESTING_POLLS 4 /* in a row: one that sleeps inside an operation does so only for a moment */
#define MOST_POLLS 1000

static atomic_bool is_closed;
static atomic_long threads[MOST_THREADS];
static atomic_bool has_unlisted_thread;
static _Thread_local bool is_listed;

/* The letter that /proc gives a thread's state, or 0 once it has ended. */
static char thread_state(long thread)
{
    char text[128];
    snprintf(text, sizeof text, "/proc/self/task/%ld/stat", thread);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        return syscall(SYS_tgkill, getpid(), thread, 0) == 0 ? '?' : 0;
    }
    ssize_t length = read(fd, text, sizeof text);
    close(fd);
    const char *name_end = length > 2 ? memrchr(text, ')', (size_t)length - 2) : NULL;
    return name_end ? name_end[2] : '?';
}

static void list_this_thread(void)
{
    is_listed = true;
    for (int i = 0; i < MOST_THREADS; i++) {
        long other = threads[i];
        bool is_vacant = !other || !thread_state(other);
        if (is_vacant && atomic_compare_exchange_strong(&threads[i], &other, syscall(SYS_gettid))) {
            return;
        }
    }
    has_unlisted_thread = true;
}

void pass_gate(void)
{
    if (!is_listed) {
        list_this_thread();
    }
    while (is_closed) {
        usleep(10 * POLL_US);
    }
}

static bool are_others_asleep(void)
{
    long self = syscall(SYS_gettid);
    for (int i = 0; i < MOST_THREADS && threads[i]; i++) {
        char letter = threads[i] == self ? 0 : thread_state(threads[i]);
        if (letter && letter != 'S') {
            return false;
        }
    }
    return !has_unlisted_thread;
}

bool close_gate(void)
{
    is_closed = true;
    int resting_polls = 0;
    for (int polls = 0; polls < MOST_POLLS; polls++) {
        resting_polls = are_others_asleep() ? resting_polls + 1 : 0;
        if (resting_polls == RESTING_POLLS) {
            return true;
        }
        usleep(POLL_US);
    }
    open_gate();
    return false;
}

void open_gate(void)
{
    is_closed = false;
}
