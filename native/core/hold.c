#include "core/hold.h"

#include <pthread.h>
#include <sys/resource.h>

#include "core/descriptors.h"
#include "core/interrupts.h"
#include "core/move.h"
#include "core/refusals.h"
#include "core/relay.h"
#include "core/rlimits.h"

/* Nothing announces that room has come back. A failed call costs microseconds, so try often. */
#define RETRY_MS 25
#define SLOWEST_RETRY_MS 500
#define REPORTS_PER_SECOND 20
/* How long the remedies may look for room without finding any. Asking the run's other nodes can take half of this. */
#define TRYING_MS 30000
#define BRIEF_SHARE 10 /* as in supervisor/holds/brief.py */

/* What one held call and the supervisor have said to each other. It is mapped for the occasion, since a hold may begin
 * on a signal stack of a few kilobytes. */
struct connection {
    struct request request;
    struct file_stat file_stat;
    enum file_kind kind;
    int channel;
    int cancel_state;
    int switches_before;
    int64_t asked_ms;
    int64_t trying_until_ms; /* 0 once the remedies have found nothing for this call */
    int64_t brief_until_ms;  /* 0 for a call that gets the whole wait */
    size_t cache_path_bytes; /* how much of the path names a cache that the file is in */
    bool is_answered;
    bool has_frozen;
    char answer[2 * PATH_MAX + 8];
};

static bool describe_name(struct connection *connection, const struct hold *hold)
{
    char *path = connection->request.path;
    if (!hold->name || !path_of_name(hold->folder, hold->name, path)) {
        return false;
    }
    size_t length;
    size_t parent_length = (size_t)(base_name(path, &length) - path);
    memcpy(connection->answer, path, parent_length);
    int parent = sys_open(AT_FDCWD, connection->answer, O_PATH | O_CLOEXEC, 0);
    if (parent < 0) {
        return false;
    }
    if (stat_of_fd(parent, &connection->file_stat)) {
        connection->kind = kind_of_filesystem(parent, connection->file_stat.device);
    }
    connection->file_stat = (struct file_stat){.device = connection->file_stat.device};
    sys_close(parent);
    return true;
}

static bool describe_file(struct connection *connection, const struct hold *hold)
{
    if (!stat_of_fd(hold->fd, &connection->file_stat) ||
        !(S_ISREG(connection->file_stat.mode) || S_ISDIR(connection->file_stat.mode))) {
        return false; /* /dev/full gives ENOSPC too */
    }
    connection->kind = kind_of_filesystem(hold->fd, connection->file_stat.device);
    return path_of_fd(hold->fd, connection->request.path);
}

/* NULL for a call that is none of our business. */
static struct connection *describe(const struct hold *hold)
{
    struct connection *connection = guard_page() ? take_scratch(sizeof *connection) : NULL;
    if (!connection) {
        return NULL;
    }
    connection->kind = KIND_OTHER;
    connection->switches_before = LOAD(switch_count);
    bool known = hold->fd < 0 ? describe_name(connection, hold) : describe_file(connection, hold);
    if (!known || connection->kind == KIND_OTHER || is_bytecode_cache(connection->request.path)) {
        free_scratch(connection, sizeof *connection);
        return NULL;
    }
    struct request *request = &connection->request;
    request->flags = hold->is_mapped ? REQUEST_MAPPED : 0;
    if (hold->fd >= 0 && sys_fcntl(hold->fd, F_GETFL, 0) & O_APPEND) {
        request->flags |= REQUEST_APPENDS;
    }
    request->fd = hold->is_mapped ? -1 : hold->fd;
    request->need_bytes = hold->need_bytes;
    request->size_bytes = connection->file_stat.size;
    request->size_limit = -1;
    request->device = connection->file_stat.device;
    request->inode = connection->file_stat.inode;
    request->flags |= hold->is_early ? REQUEST_EARLY : 0;
    append_text(request->call, hold->call);
    connection->channel = -1;
    return connection;
}

/* A job that ignores errors in a loop must not be slowed by our reports of them. */
static bool may_report(const struct request *request)
{
    static uint64_t last_late_inode;
    static int64_t second;
    static int reports;
    if (request->flags & REQUEST_LATE && LOAD(last_late_inode) != request->inode) {
        STORE(last_late_inode, request->inode);
        return true; /* every file that has lost data has to be named */
    }
    int64_t now_s = now_ms() / 1000;
    if (LOAD(second) != now_s) {
        STORE(second, now_s);
        STORE(reports, 0);
    }
    return ADD(reports, 1) <= REPORTS_PER_SECOND;
}

/* Waits for the supervisor to look at the disk, because the job may delete the evidence next. */
static void report_failure(struct connection *connection)
{
    struct shared_state *page = guard_page();
    if (connection->channel < 0 && page && may_report(&connection->request)) {
        connection->channel = channel_open();
    }
    if (page && connection->channel >= 0 && channel_send(connection->channel, &connection->request, REQUEST_FAILED)) {
        while (channel_await(page, connection->channel, connection->answer, sizeof connection->answer) > 0 &&
               connection->answer[0] != ANSWER_NOTED) {
        }
    }
}

static void hang_up(struct connection *connection)
{
    if (connection->has_frozen) {
        thaw();
    }
    if (connection->channel >= 0) {
        sys_close(connection->channel);
    }
    if (connection->asked_ms) {
        pthread_setcancelstate(connection->cancel_state, NULL);
    }
    free_scratch(connection, sizeof *connection);
}

/* A per-file cap takes only the end of a file, so nothing is missing if the server has all up to this write. A write
 * that ends inside the file cannot have met the cap, and has been handed the error of another. */
static bool has_lost_nothing_to_cap(const struct hold *hold, struct connection *connection)
{
    int64_t known_size = connection->file_stat.size;
    bool appends = sys_fcntl(hold->fd, F_GETFL, 0) & O_APPEND;
    int64_t start = hold->is_write && hold->offset >= 0 ? hold->offset : lseek(hold->fd, 0, SEEK_CUR);
    if (syscall(SYS_fdatasync, hold->fd) != 0 || !fresh_stat_of_fd(hold->fd, &connection->file_stat)) {
        return false;
    }
    int64_t size = connection->file_stat.size;
    return size >= known_size && size >= start && (!hold->is_write || appends || hold->need_bytes > size - start);
}

/* Whether `ulimit -f` is set. If that is what stopped the call, the request says so. */
static bool has_own_cap(const struct hold *hold, struct request *request)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
        return false;
    }
    int64_t position = hold->fd < 0 ? 0 : lseek(hold->fd, 0, SEEK_CUR);
    int64_t reach = position > request->size_bytes ? position : request->size_bytes;
    if ((uint64_t)reach + (uint64_t)hold->need_bytes >= limit.rlim_cur) {
        request->size_limit = (int64_t)limit.rlim_cur;
    }
    return true;
}

/* Whether the error may be that of an earlier write, which a server has refused since. */
static bool may_be_late(const struct hold *hold, const struct connection *connection)
{
    return is_remote(connection->kind) && hold->fd >= 0 && !hold->is_own_error;
}

static bool may_hold(struct shared_state *page, struct hold *hold, struct connection *connection)
{
    bool hit_cap = connection->request.error == EFBIG;
    if (hit_cap && has_own_cap(hold, &connection->request)) {
        return false; /* no file is helped past a cap that the user has set */
    }
    bool can_move = page && hold->fd >= 0 && LOAD(page->can_move);
    if (may_be_late(hold, connection)) {
        bool is_whole = hit_cap && can_move && has_lost_nothing_to_cap(hold, connection);
        if (!is_whole) {
            connection->request.flags |= REQUEST_LATE;
            hold->was_late = true;
            return false;
        }
    }
    if (!page || connection->kind == KIND_SHM) {
        return false;
    }
    return !hit_cap || can_move;
}

/* A brief wait still lasts until the supervisor has tried what it can, such as giving its own reserve back. */
static bool is_brief_wait_over(const struct connection *connection, int64_t now)
{
    return connection->brief_until_ms && now >= connection->brief_until_ms && now >= connection->trying_until_ms;
}

/* Whether the call may go on waiting for someone to make room. The deadline is enforced here, in the job, so that a
 * stuck supervisor strands nothing. */
static bool may_keep_waiting(struct shared_state *page, const struct hold *hold, int64_t now)
{
    int64_t wait_ms = LOAD(page->holds.wait_ms);
    int64_t latest_ms = LOAD(page->holds.latest_end_ms);
    if (wait_ms == 0 || LOAD(page->holds.given_up)) {
        return false;
    }
    if (was_interrupted(page, hold->began_ms)) {
        hold->connection->request.flags |= REQUEST_INTERRUPTED;
        return false;
    }
    if ((wait_ms > 0 && now - hold->began_ms >= wait_ms) || (latest_ms && now >= latest_ms)) {
        STORE(page->holds.given_up, 1);
        return false;
    }
    if (!is_brief_wait_over(hold->connection, now)) {
        return true;
    }
    if (!hold->connection->is_answered) {
        STORE(page->holds.given_up, 1); /* the supervisor is stuck, and later calls need not find that out again */
    }
    return false;
}

/* Past its deadline, a call stays for the remedies' first answer to it, and for as long as they really make room. */
static bool awaits_remedy(struct shared_state *page, struct connection *connection, int64_t now)
{
    if (!LOAD(page->remedies)) {
        return false;
    }
    if (now < LOAD(page->holds.working_until_ms)) {
        /* Its own turn may come only after the work that is being done for another call. */
        connection->trying_until_ms = connection->trying_until_ms ? now + TRYING_MS : 0;
        return true;
    }
    if (now < connection->trying_until_ms) {
        return true;
    }
    /* A supervisor that is still answering the calls ahead of this one is busy, not silent. */
    if (!connection->is_answered && connection->asked_ms && now - connection->asked_ms >= ANSWER_MS &&
        now - LOAD(page->holds.answered_ms) >= ANSWER_MS) {
        STORE(page->silent, 1);
    }
    return !connection->is_answered && !LOAD(page->silent);
}

static bool may_stay(struct shared_state *page, const struct hold *hold, int64_t now)
{
    return may_keep_waiting(page, hold, now) || awaits_remedy(page, hold->connection, now);
}

/* Only the supervisor knows what a call is worth. Until it answers, the call is taken for one that waits briefly. */
static int64_t end_of_unanswered_wait(struct shared_state *page, int64_t now)
{
    int64_t share_ms = (now - LOAD(page->holds.started_ms)) / BRIEF_SHARE;
    return LOAD(page->holds.holds_all) ? 0 : now + (share_ms > TRYING_MS ? share_ms : TRYING_MS);
}

static bool ask_to_hold(struct shared_state *page, struct hold *hold, struct connection *connection)
{
    int64_t now = now_ms();
    hold->began_ms = hold->began_ms ? hold->began_ms : now;
    if (!may_stay(page, hold, now)) {
        return false;
    }
    /* Cancelled in the middle, the thread would leave the supervisor thinking that it still waits. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &connection->cancel_state);
    connection->asked_ms = now;
    connection->brief_until_ms = end_of_unanswered_wait(page, now);
    connection->request.flags |= must_relay() ? REQUEST_KEEPS_GIL : 0;
    connection->channel = channel_open();
    return connection->channel >= 0 && channel_send(connection->channel, &connection->request, REQUEST_HOLD);
}

static void take_part_in_move(const struct hold *hold, struct connection *connection, size_t length)
{
    bool done = false;
    if (connection->answer[0] == ANSWER_FREEZE) {
        done = connection->has_frozen = connection->has_frozen || (!hold->is_mapped && freeze(hold->fd));
    } else if (connection->has_frozen) {
        const char *target = connection->answer + 1;
        size_t link_at = strlen(target) + 2;
        done = connection->answer[0] == ANSWER_SWITCH && link_at < length &&
               switch_to(hold->fd, target, connection->answer + link_at);
        connection->has_frozen = false;
        thaw();
    }
    if (connection->answer[0] != ANSWER_THAW) {
        channel_send(connection->channel, &connection->request, done ? REQUEST_DONE : REQUEST_REFUSED);
    }
}

static bool has_moved(const struct hold *hold, const struct connection *connection)
{
    struct file_stat file_stat;
    return stat_of_fd(hold->fd, &file_stat) && !is_same_file(&file_stat, &connection->file_stat);
}

/* Hundreds of calls that all try often would leave the remedy no core. */
static int retry_ms(struct shared_state *page)
{
    int64_t spread_ms = RETRY_MS * (1 + LOAD(page->holds.held_calls) / 8);
    return (int)(spread_ms < SLOWEST_RETRY_MS ? spread_ms : SLOWEST_RETRY_MS);
}

static int64_t take_number(const char **text)
{
    int64_t number = 0;
    for (; **text >= '0' && **text <= '9'; ++*text) {
        number = number * 10 + (**text - '0');
    }
    *text += **text == ' ';
    return number;
}

static void follow_answer(struct shared_state *page, const struct hold *hold, struct connection *connection,
                          size_t length)
{
    char answer = connection->answer[0];
    if (answer == ANSWER_SHOW) {
        relay(connection->answer + 1, length - 1);
        return;
    }
    if (!connection->is_answered) {
        connection->is_answered = true;
        STORE(page->holds.answered_ms, now_ms());
    }
    if (answer == ANSWER_TRYING || answer == ANSWER_WAIT) {
        connection->trying_until_ms = answer == ANSWER_TRYING ? now_ms() + TRYING_MS : 0;
        const char *numbers = connection->answer + 1;
        connection->brief_until_ms = take_number(&numbers);
        connection->cache_path_bytes = (size_t)take_number(&numbers);
    }
    bool is_about_move = answer == ANSWER_FREEZE || answer == ANSWER_THAW || answer == ANSWER_SWITCH;
    if (is_about_move && !has_moved(hold, connection)) {
        take_part_in_move(hold, connection, length);
    }
}

static bool may_try_now(struct shared_state *page, const struct connection *connection)
{
    if (connection->has_frozen || connection->request.error == EFBIG) {
        return false; /* only a move can help it */
    }
    return now_ms() >= LOAD(page->pause.paused_until_ms);
}

/* Follows the supervisor's next answer, if one comes before the next try. False if the call is to fail. */
static bool listen_for_answer(struct shared_state *page, const struct hold *hold, struct connection *connection)
{
    ssize_t length =
        channel_receive(connection->channel, connection->answer, sizeof connection->answer, retry_ms(page));
    if (length <= 0) {
        return length == 0;
    }
    if (connection->answer[0] == ANSWER_FAIL) {
        return false;
    }
    follow_answer(page, hold, connection, (size_t)length);
    return true;
}

/* The descriptor now has another file. Unless a remedy has switched it, the job has, and that file must not get these
 * bytes. */
static bool go_on_in_copy(struct hold *hold, const struct connection *connection)
{
    bool was_switched = LOAD(switch_count) != connection->switches_before;
    if (was_switched) {
        hold_end(hold);
    }
    return was_switched;
}

static bool wait_for_next_try(struct hold *hold, struct connection *connection)
{
    struct shared_state *page;
    while ((page = acting_page()) && may_stay(page, hold, now_ms()) && listen_for_answer(page, hold, connection)) {
        if (has_moved(hold, connection)) {
            return go_on_in_copy(hold, connection);
        }
        if (may_try_now(page, connection)) {
            return true;
        }
    }
    return false;
}

/* The last file whose early hold brought no room, and when that began. */
static uint64_t waited_inode;
static int64_t waited_since_ms;

bool has_waited_in_vain(struct shared_state *page, const struct file_stat *file)
{
    return page && LOAD(waited_inode) == file->inode && file->inode &&
           (LOAD(page->holds.given_up) || !LOAD(page->holds.wait_ms));
}

/* Whether the call is to be tried again, because room may have come. */
static bool wait_for_room(struct hold *hold, struct connection *connection)
{
    struct shared_state *page = acting_page();
    if (!may_hold(page, hold, connection)) {
        return false;
    }
    if (!connection->asked_ms && !ask_to_hold(page, hold, connection)) {
        return false;
    }
    return wait_for_next_try(hold, connection);
}

/* An early hold that ends is no failure yet: its call is still to be made, and its time counts when that fails. */
static void stop_waiting(struct hold *hold, struct connection *connection)
{
    bool was_brief = is_brief_wait_over(connection, now_ms());
    if (hold->is_early) {
        STORE(waited_since_ms, hold->began_ms);
        STORE(waited_inode, connection->file_stat.inode);
    } else {
        if (has_waited_in_vain(guard_page(), &connection->file_stat)) {
            hold->began_ms = LOAD(waited_since_ms);
        }
        connection->request.held_ms = hold->began_ms ? now_ms() - hold->began_ms : 0;
        report_failure(connection);
    }
    if (was_brief) {
        note_refusal(&connection->request, connection->cache_path_bytes);
    }
}

static bool hold_for_room(struct hold *hold, int error)
{
    if (!hold->connection) {
        hold->connection = describe(hold);
    }
    struct connection *connection = hold->connection;
    if (!connection) {
        return false;
    }
    connection->request.error = error;
    /* A late error has to be reported even if the same call was just refused. */
    bool is_repeat = !connection->asked_ms && !may_be_late(hold, connection) && was_just_refused(&connection->request);
    if (!is_repeat) {
        if (wait_for_room(hold, connection)) {
            return true;
        }
        stop_waiting(hold, connection);
    }
    hang_up(connection);
    hold->connection = NULL;
    return false;
}

bool hold_again(struct hold *hold, int error)
{
    bool again = false;
    if (error == EMFILE) {
        again = raise_file_limit(&hold->idle_tries);
    } else if (is_room_error(error)) {
        again = hold_for_room(hold, error);
    }
    errno = error;
    return again;
}

void hold_end(struct hold *hold)
{
    struct connection *connection = hold->connection;
    if (connection) {
        int saved = errno;
        channel_send(connection->channel, &connection->request, REQUEST_RESUMED);
        hang_up(connection);
        hold->connection = NULL;
        errno = saved;
    }
}

struct connection *describe_fd(const char *call, int fd)
{
    int saved = errno;
    struct hold hold = HOLD_ON_FD(call, fd);
    struct connection *connection = fd < 0 ? NULL : describe(&hold);
    errno = saved;
    return connection;
}

void report_final_error(struct connection *connection, int error)
{
    if (connection) {
        int saved = errno;
        if (is_room_error(error)) {
            connection->request.error = error;
            connection->request.flags |= REQUEST_LATE;
            report_failure(connection);
        }
        hang_up(connection);
        errno = saved;
    }
}
