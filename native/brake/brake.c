/* Watches the job's memory, and stops the job before it reaches the limit. The mover calls this through ctypes. It is C
 * because two cores fill 20 GB a second, and because beside fifty busy processes the watcher gets one short turn. */
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "protocol.h"

#define EXPORT __attribute__((visibility("default")))
#define SEIZE 0x4206
#define INTERRUPT 0x4207
#ifdef __x86_64__
#define CALL_SCHED_SETATTR 314
#else
#define CALL_SCHED_SETATTR 274
#endif

#define SHORTEST_NAP_S 0.0002
#define LONGEST_NAP_S 1.0
#define LATE_S 0.008 /* how late a wake-up can come on a busy machine: two ticks of the scheduler */
#define PACE_MEMORY_S 0.02
#define OVERSHOOT_S 2.0
#define OVERSHOOT_FACTOR 3 /* a job that is filling an array which cannot fit loses nothing by an early stop */
#define PRUNE_S 0.2

static double now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static double least(double one, double other)
{
    return one < other ? one : other;
}

static pid_t pid_of(uint64_t member)
{
    return (pid_t)(member & ((1 << MEMBER_PID_BITS) - 1));
}

static void read_text(int fd, char *text, size_t size)
{
    ssize_t count = pread(fd, text, size - 1, 0);
    text[count < 0 ? 0 : count] = '\0';
}

static void read_proc(pid_t pid, const char *name, char *text, size_t size)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    read_text(fd, text, size);
    close(fd);
}

/* strtol would do, but newer headers bind it to a symbol that older glibc lacks. */
static int64_t number_after(const char *text, const char *name)
{
    const char *digit = strstr(text, name);
    int64_t number = 0;
    for (digit = digit ? digit + strlen(name) + strspn(digit + strlen(name), " \t") : "";
         *digit >= '0' && *digit <= '9'; digit++) {
        number = number * 10 + (*digit - '0');
    }
    return number;
}

/* Whether the process still has our port where it said. Its id may have gone to a stranger, or it may have called exec.
 */
static bool is_member(uint64_t member)
{
    struct port port = {0};
    struct iovec here = {&port, sizeof port};
    struct iovec there = {(void *)((member >> MEMBER_PID_BITS) * PORT_ALIGNMENT), sizeof port};
    process_vm_readv(pid_of(member), &here, 1, &there, 1, 0);
    return port.magic == PORT_MAGIC && port.mover_pid == getpid();
}

/* A signal of 0 reads no memory, so it never waits for a process that is busy mapping some. */
static void drop_ended_members(struct paging *paging)
{
    for (int i = 0; i < MEMBER_SLOTS; i++) {
        uint64_t member = paging->members[i];
        if (member && kill(pid_of(member), 0) != 0) {
            __sync_bool_compare_and_swap(&paging->members[i], member, 0);
        }
    }
}

/* A process that has called exec has several entries, which lie close together. */
static bool is_repeated(const struct paging *paging, int slot)
{
    pid_t pid = pid_of(paging->members[slot]);
    for (int earlier = pid % MEMBER_SLOTS; earlier != slot; earlier = (earlier + 1) % MEMBER_SLOTS) {
        if (pid_of(paging->members[earlier]) == pid) {
            return true;
        }
    }
    return false;
}

static int64_t resident_bytes(pid_t pid)
{
    char text[128];
    read_proc(pid, "statm", text, sizeof text);
    return number_after(text, " ") * getpagesize();
}

EXPORT int64_t read_gauge(const struct gauge *gauge, const struct paging *paging)
{
    int64_t used = gauge->base_bytes;
    if (gauge->pid > 0) {
        return used + resident_bytes((pid_t)gauge->pid);
    }
    if (gauge->pid == ALL_MEMBERS) {
        for (int i = 0; i < MEMBER_SLOTS; i++) {
            used += paging->members[i] && !is_repeated(paging, i) ? resident_bytes(pid_of(paging->members[i])) : 0;
        }
        return used;
    }
    for (int i = 0; gauge->member_bytes && i < MEMBER_SLOTS; i++) {
        used += paging->members[i] ? gauge->member_bytes : 0;
    }
    char text[8192] = "\n";
    read_text((int)gauge->fd, text + 1, sizeof text - 1);
    for (const struct gauge_field *field = gauge->fields; field < gauge->fields + GAUGE_FIELDS && field->weight;
         field++) {
        used += field->weight * number_after(text, field->name);
    }
    return text[1] ? used : 0; /* a cgroup that is gone reads as nothing */
}

/* Asks a thread to stop. The caller's thread becomes its tracer, until it detaches or ends. */
EXPORT bool seize(pid_t tid, struct seized *seized)
{
    if (syscall(SYS_ptrace, SEIZE, tid, 0L, PTRACE_O_TRACESYSGOOD) != 0) {
        return false;
    }
    seized->tid = tid;
    seized->call[0] = '\0';
#ifdef __aarch64__
    /* There a call's result takes the place of its first argument, so that has to be read while the call lasts. */
    read_proc(tid, "syscall", seized->call, sizeof seized->call);
#endif
    syscall(SYS_ptrace, INTERRUPT, tid, 0L, 0L);
    return true;
}

static void add_seized(struct watch *watch, pid_t tid)
{
    if (watch->seized_count < SEIZED_SLOTS && seize(tid, &watch->seized[watch->seized_count])) {
        watch->seized_count++;
    }
}

static void seize_other_threads(struct watch *watch, pid_t pid)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    for (struct dirent *entry; threads && (entry = readdir(threads));) {
        pid_t tid = (pid_t)number_after(entry->d_name, "");
        if (tid && tid != pid) {
            add_seized(watch, tid);
        }
    }
    if (threads) {
        closedir(threads);
    }
}

/* First each process's main thread, which takes no reading of /proc, and so fits in one turn on the CPU. */
EXPORT void brake(struct watch *watch, struct paging *paging)
{
    watch->seized_count = 0;
    for (int i = 0; i < MEMBER_SLOTS; i++) {
        if (paging->members[i] && is_member(paging->members[i])) {
            add_seized(watch, pid_of(paging->members[i]));
        }
    }
    for (int64_t i = 0, processes = watch->seized_count; i < processes; i++) {
        seize_other_threads(watch, (pid_t)watch->seized[i].tid);
    }
}

/* Reads the gauge, and returns how long it can be left alone: 0 when the job has to be stopped. */
static double look_at(struct gauge *gauge, const struct watch *watch, const struct paging *paging, double since_s)
{
    int64_t used = read_gauge(gauge, paging);
    double pace = (double)(used - gauge->used_bytes) / (since_s < 0.001 ? 0.001 : since_s);
    double faded = (double)gauge->pace_bytes * (1 - least(1, since_s / PACE_MEMORY_S));
    gauge->pace_bytes = (int64_t)(pace > faded ? pace : faded);
    gauge->used_bytes = used;
    gauge->highest_bytes = used > gauge->highest_bytes ? used : gauge->highest_bytes;
    if (used < gauge->line_bytes - gauge->ahead_bytes) {
        gauge->raised_line_bytes = 0;
    }
    bool will_overshoot = now_s() - (double)paging->overshoot_ms / 1000 < OVERSHOOT_S;
    double most_ahead = (double)gauge->ahead_bytes * (will_overshoot ? OVERSHOOT_FACTOR : 1);
    double line = (double)gauge->line_bytes - least((double)gauge->pace_bytes * LATE_S, most_ahead);
    double room = (gauge->raised_line_bytes ? (double)gauge->raised_line_bytes : line) - (double)used;
    if (room <= 0) {
        return 0;
    }
    /* A job at rest has to get up to speed first, so it may have part of the margin. */
    bool is_rising = (double)gauge->pace_bytes * LONGEST_NAP_S > room;
    double margin = is_rising ? 0 : (double)(gauge->limit_bytes - gauge->line_bytes) / 3;
    double nap_s = (room + margin) / (double)watch->fastest_bytes;
    return nap_s < SHORTEST_NAP_S ? SHORTEST_NAP_S : nap_s;
}

/* A short slice makes the scheduler wake a thread sooner, since Linux 6.12. Its code must not be what is paged out. */
static void become_prompt(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_ns, deadline_ns, period_ns;
    } attributes = {.size = sizeof attributes, .nice = nice(0), .slice_ns = 100000};
    syscall(CALL_SCHED_SETATTR, 0, &attributes, 0);
    mlock((void *)become_prompt, 1);
}

/* Returns the index of the gauge for which it has begun to stop the job, or -1 once `wake_fd` can be read. */
EXPORT int watch_memory(struct watch *watch, struct shared_state *page)
{
    become_prompt();
    double looked_s = now_s();
    double pruned_s = 0;
    for (int i = 0; i < watch->gauge_count; i++) {
        watch->gauges[i].used_bytes = read_gauge(&watch->gauges[i], &page->paging);
    }
    for (;;) {
        double now = now_s();
        if (now - pruned_s > PRUNE_S) {
            drop_ended_members(&page->paging);
            pruned_s = now;
        }
        double nap_s = LONGEST_NAP_S;
        int64_t room_bytes = INT64_MAX;
        for (int i = 0; i < watch->gauge_count && !page->observe; i++) {
            struct gauge *gauge = &watch->gauges[i];
            nap_s = least(nap_s, look_at(gauge, watch, &page->paging, now - looked_s));
            if (nap_s == 0) {
                brake(watch, &page->paging);
                return i;
            }
            int64_t left_bytes = gauge->limit_bytes - gauge->used_bytes;
            room_bytes = left_bytes < room_bytes ? left_bytes : room_bytes;
        }
        page->paging.room_bytes = room_bytes < 0 ? 0 : room_bytes;
        looked_s = now;
        struct pollfd wake = {(int)watch->wake_fd, POLLIN, 0};
        struct timespec nap = {(time_t)nap_s, (long)((nap_s - (double)(time_t)nap_s) * 1e9)};
        if (ppoll(&wake, 1, &nap, NULL) > 0) {
            return -1;
        }
    }
}
