#include "core/rlimits.h"

#include <sys/select.h>

#include "core/events.h"
#include "core/python.h"

#define LEAST_STEP 64
#define TOP_DESCRIPTORS 8
/* Another thread may have raised the limit or closed some files since the call failed. */
#define MOST_IDLE_TRIES 3

/* Past FD_SETSIZE, a program that uses select() without checking its range writes beyond its fd_set. Python checks.
 * There, a raised limit is odd or one short of the hard limit, so that it is never taken for one that a user chose. */
static rlim_t highest_file_limit(rlim_t hard)
{
    if (hard <= FD_SETSIZE) {
        return hard;
    }
    return is_running_python() ? hard - 1 : FD_SETSIZE;
}

static rlim_t highest_soft(__rlimit_resource_t resource, struct rlimit limit)
{
    return resource == RLIMIT_NOFILE ? highest_file_limit(limit.rlim_max) : limit.rlim_max;
}

static bool read_raisable(__rlimit_resource_t resource, struct rlimit *limit)
{
    return acting_page() && getrlimit(resource, limit) == 0 && limit->rlim_cur < highest_soft(resource, *limit);
}

static bool set_soft(__rlimit_resource_t resource, struct rlimit limit, rlim_t soft)
{
    limit.rlim_cur = soft;
    return syscall(SYS_prlimit64, 0, resource, &limit, NULL) == 0;
}

/* What a limit on open files was raised from; itself if it was not. */
static rlim_t original_of(struct shared_state *page, rlim_t soft)
{
    for (int i = 0; i < RAISED_SLOTS; i++) {
        int64_t original = LOAD(page->raised_limits[i].original);
        if (original && (rlim_t)LOAD(page->raised_limits[i].raised) == soft) {
            return (rlim_t)original;
        }
    }
    return soft;
}

static void note_raised(struct shared_state *page, rlim_t before, rlim_t raised)
{
    rlim_t original = original_of(page, before);
    for (int i = 0; i < RAISED_SLOTS; i++) {
        struct raised_limit *slot = &page->raised_limits[i];
        if (SWAP_IF(slot->raised, 0, (int64_t)raised)) {
            STORE(slot->original, (int64_t)(original > FD_SETSIZE ? original : FD_SETSIZE));
        }
        if ((rlim_t)LOAD(slot->raised) == raised) {
            return;
        }
    }
}

/* Returns the new soft limit, which may be less than was wanted; 0 if it could not be set. */
static rlim_t raise_soft(__rlimit_resource_t resource, struct rlimit limit, rlim_t wanted)
{
    struct shared_state *page = guard_page();
    bool is_past_select = resource == RLIMIT_NOFILE && wanted > FD_SETSIZE;
    rlim_t highest = highest_soft(resource, limit);
    rlim_t soft = is_past_select ? wanted | 1 : wanted;
    soft = soft < highest ? soft : highest;
    if (page && is_past_select && soft > FD_SETSIZE) {
        note_raised(page, limit.rlim_cur, soft);
    }
    return set_soft(resource, limit, soft) ? soft : 0;
}

/* Through the ring, since the socket would take a descriptor. */
static void announce(__rlimit_resource_t resource, rlim_t before)
{
    char number[24];
    *append_number(number, before) = '\0';
    post_event(EVENT_LIMIT, 0, NULL, resource == RLIMIT_NOFILE ? "nofile" : "nproc", number);
}

static bool is_open(rlim_t fd)
{
    return fd <= INT_MAX && sys_fcntl((int)fd, F_GETFD, 0) >= 0;
}

/* The kernel gives out the lowest free number, so while the last `count` are free there is room for that many. */
static bool is_near_limit(rlim_t soft, rlim_t count)
{
    for (rlim_t below = 1; below <= count; below++) {
        if (below > soft || is_open(soft - below)) {
            return true;
        }
    }
    return false;
}

static bool has_free_descriptors(rlim_t soft, int count)
{
    for (rlim_t fd = 0; fd < soft && count > 0; fd++) {
        count -= !is_open(fd);
    }
    return count == 0;
}

/* Not straight to the hard limit, which can be a billion: some programs close every descriptor up to the soft one. */
static rlim_t doubled(rlim_t soft)
{
    return soft + (soft > LEAST_STEP ? soft : LEAST_STEP);
}

SLOW_PATH bool raise_file_limit(int *idle_tries)
{
    int saved = errno;
    struct rlimit limit;
    /* EMFILE can also be inotify's own limit, or a FUSE server's. */
    if (read_raisable(RLIMIT_NOFILE, &limit) && is_near_limit(limit.rlim_cur, TOP_DESCRIPTORS) &&
        raise_soft(RLIMIT_NOFILE, limit, doubled(limit.rlim_cur))) {
        announce(RLIMIT_NOFILE, limit.rlim_cur);
        *idle_tries = 0;
    }
    errno = saved;
    return acting_page() && ++*idle_tries <= MOST_IDLE_TRIES;
}

/* A program whose inherited descriptors fill the original range could open nothing, so it keeps the raised limit. */
void drop_inherited_file_limit(struct shared_state *page)
{
    struct rlimit limit;
    if (!LOAD(page->raised_limits[0].raised) || getrlimit(RLIMIT_NOFILE, &limit) != 0) {
        return;
    }
    rlim_t original = original_of(page, limit.rlim_cur);
    if (original < limit.rlim_cur && has_free_descriptors(original, LEAST_STEP)) {
        set_soft(RLIMIT_NOFILE, limit, original);
    }
}

bool can_raise_file_limit(void)
{
    int saved = errno;
    struct rlimit limit;
    bool can = read_raisable(RLIMIT_NOFILE, &limit);
    errno = saved;
    return can;
}

static struct loan lend(__rlimit_resource_t resource, struct rlimit limit, rlim_t soft)
{
    return (struct loan){resource, limit.rlim_cur, raise_soft(resource, limit, soft)};
}

/* A limit that someone else has changed meanwhile is left to them. */
static void end_loan(struct loan loan, bool was_needed)
{
    struct rlimit limit;
    if (was_needed) {
        announce(loan.resource, loan.before);
    } else if (getrlimit(loan.resource, &limit) == 0 && limit.rlim_cur == loan.lent) {
        set_soft(loan.resource, limit, loan.before);
    }
}

struct loan lend_descriptors(int count)
{
    int saved = errno;
    struct rlimit limit;
    struct loan loan = {0};
    if (read_raisable(RLIMIT_NOFILE, &limit) && is_near_limit(limit.rlim_cur, (rlim_t)count)) {
        rlim_t enough = limit.rlim_cur + (rlim_t)count;
        loan = lend(RLIMIT_NOFILE, limit, enough > doubled(limit.rlim_cur) ? enough : doubled(limit.rlim_cur));
    }
    errno = saved;
    return loan;
}

void end_descriptor_loan(struct loan loan)
{
    if (loan.lent) {
        int saved = errno;
        end_loan(loan, is_open(loan.before));
        errno = saved;
    }
}

/* The limit counts all of the user's processes on the machine, so no smaller step is sure to be enough. */
struct loan lend_processes(void)
{
    int saved = errno;
    struct rlimit limit;
    struct loan loan = {0};
    if (read_raisable(RLIMIT_NPROC, &limit)) {
        loan = lend(RLIMIT_NPROC, limit, limit.rlim_max);
    }
    errno = saved;
    return loan;
}

void end_process_loan(struct loan loan, bool has_helped)
{
    if (loan.lent) {
        int saved = errno;
        end_loan(loan, has_helped);
        errno = saved;
    }
}
