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

/* Mapped for the occasion: a hold may begin on a signal stack of a few kilobytes. */
struct conversation {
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

static bool describe_name(struct conversation *talk, const struct hold *hold)
{
    char *path = talk->request.path;
    if (!hold->name || !path_of_name(hold->folder, hold->name, path)) {
        return false;
    }
    size_t length;
    size_t parent_length = (size_t)(base_name(path, &length) - path);
    memcpy(talk->answer, path, parent_length);
    int parent = sys_open(AT_FDCWD, talk->answer, O_PATH | O_CLOEXEC, 0);
    if (parent < 0) {
        return false;
    }
    if (stat_of_fd(parent, &talk->file_stat)) {
        talk->kind = kind_of_filesystem(parent, talk->file_stat.device);
    }
    talk->file_stat = (struct file_stat){.device = talk->file_stat.device};
    sys_close(parent);
    return true;
}

static bool describe_file(struct conversation *talk, const struct hold *hold)
{
    if (!stat_of_fd(hold->fd, &talk->file_stat) || !(S_ISREG(talk->file_stat.mode) || S_ISDIR(talk->file_stat.mode))) {
        return false; /* /dev/full gives ENOSPC too */
    }
    talk->kind = kind_of_filesystem(hold->fd, talk->file_stat.device);
    return path_of_fd(hold->fd, talk->request.path);
}

/* NULL for a call that is none of our business. */
static struct conversation *describe(const struct hold *hold)
{
    struct conversation *talk = guard_page() ? take_scratch(sizeof *talk) : NULL;
    if (!talk) {
        return NULL;
    }
    talk->kind = KIND_OTHER;
    talk->switches_before = LOAD(switch_count);
    bool known = hold->fd < 0 ? describe_name(talk, hold) : describe_file(talk, hold);
    if (!known || talk->kind == KIND_OTHER || is_bytecode_cache(talk->request.path)) {
        free_scratch(talk, sizeof *talk);
        return NULL;
    }
    struct request *request = &talk->request;
    request->flags = hold->is_mapped ? REQUEST_MAPPED : 0;
    if (hold->fd >= 0 && sys_fcntl(hold->fd, F_GETFL, 0) & O_APPEND) {
        request->flags |= REQUEST_APPENDS;
    }
    request->fd = hold->is_mapped ? -1 : hold->fd;
    request->need_bytes = hold->need_bytes;
    request->size_bytes = talk->file_stat.size;
    request->size_limit = -1;
    request->device = talk->file_stat.device;
    request->inode = talk->file_stat.inode;
    request->flags |= hold->is_early ? REQUEST_EARLY : 0;
    append_text(request->call, hold->call);
    talk->channel = -1;
    return talk;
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
static void report_failure(struct conversation *talk)
{
    struct page *page = guard_page();
    if (talk->channel < 0 && page && may_report(&talk->request)) {
        talk->channel = channel_open();
    }
    if (page && talk->channel >= 0 && channel_send(talk->channel, &talk->request, REQUEST_FAILED)) {
        while (channel_await(page, talk->channel, talk->answer, sizeof talk->answer) > 0 &&
               talk->answer[0] != ANSWER_NOTED) {
        }
    }
}

static void hang_up(struct conversation *talk)
{
    if (talk->has_frozen) {
        thaw();
    }
    if (talk->channel >= 0) {
        sys_close(talk->channel);
    }
    if (talk->asked_ms) {
        pthread_setcancelstate(talk->cancel_state, NULL);
    }
    free_scratch(talk, sizeof *talk);
}

/* A per-file cap takes only the end of a file, so nothing is missing if the server has all up to this write. A write
 * that ends inside the file cannot have met the cap, and has been handed the error of another. */
static bool has_lost_nothing_to_cap(const struct hold *hold, struct conversation *talk)
{
    int64_t known_size = talk->file_stat.size;
    bool appends = sys_fcntl(hold->fd, F_GETFL, 0) & O_APPEND;
    int64_t start = hold->is_write && hold->offset >= 0 ? hold->offset : lseek(hold->fd, 0, SEEK_CUR);
    if (syscall(SYS_fdatasync, hold->fd) != 0 || !fresh_stat_of_fd(hold->fd, &talk->file_stat)) {
        return false;
    }
    int64_t size = talk->file_stat.size;
    return size >= known_size && size >= start && (!hold->is_write || appends || hold->need_bytes > size - start);
}

static bool may_hold(struct page *page, struct hold *hold, struct conversation *talk)
{
    struct request *request = &talk->request;
    struct rlimit limit;
    bool hit_cap = request->error == EFBIG;
    if (hit_cap && getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
        int64_t position = hold->fd < 0 ? 0 : lseek(hold->fd, 0, SEEK_CUR);
        int64_t reach = position > request->size_bytes ? position : request->size_bytes;
        if ((uint64_t)reach + (uint64_t)hold->need_bytes >= limit.rlim_cur) {
            request->size_limit = (int64_t)limit.rlim_cur;
        }
        return false; /* the user has set a cap of their own, and we do not help a file past it */
    }
    bool can_move = page && hold->fd >= 0 && LOAD(page->can_move);
    if (is_remote(talk->kind) && hold->fd >= 0 && !hold->is_own_error &&
        !(hit_cap && can_move && has_lost_nothing_to_cap(hold, talk))) {
        request->flags |= REQUEST_LATE;
        hold->was_late = true;
        return false;
    }
    return page && talk->kind != KIND_SHM && (!hit_cap || can_move);
}

/* A brief wait still lasts until the supervisor has tried what it can, such as giving its own reserve back. */
static bool is_brief_wait_over(const struct conversation *talk, int64_t now)
{
    return talk->brief_until_ms && now >= talk->brief_until_ms && now >= talk->trying_until_ms;
}

/* Whether the call may go on waiting for someone to make room. The deadline is enforced here, in the job, so that a
 * stuck supervisor strands nothing. */
static bool may_keep_waiting(struct page *page, const struct hold *hold, int64_t now)
{
    int64_t wait_ms = LOAD(page->wait_ms);
    int64_t latest_ms = LOAD(page->latest_end_ms);
    if (wait_ms == 0 || LOAD(page->given_up)) {
        return false;
    }
    if (was_interrupted(page, hold->began_ms)) {
        hold->conversation->request.flags |= REQUEST_INTERRUPTED;
        return false;
    }
    if ((wait_ms > 0 && now - hold->began_ms >= wait_ms) || (latest_ms && now >= latest_ms)) {
        STORE(page->given_up, 1);
        return false;
    }
    if (!is_brief_wait_over(hold->conversation, now)) {
        return true;
    }
    if (!hold->conversation->is_answered) {
        STORE(page->given_up, 1); /* the supervisor is stuck, and later calls need not find that out again */
    }
    return false;
}

/* Past its deadline, a call stays for the remedies' first answer to it, and for as long as they really make room. */
static bool awaits_remedy(struct page *page, struct conversation *talk, int64_t now)
{
    if (!LOAD(page->remedies)) {
        return false;
    }
    if (now < LOAD(page->working_until_ms)) {
        /* Its own turn may come only after the work that is being done for another call. */
        talk->trying_until_ms = talk->trying_until_ms ? now + TRYING_MS : 0;
        return true;
    }
    if (now < talk->trying_until_ms) {
        return true;
    }
    /* A supervisor that is still answering the calls ahead of this one is busy, not silent. */
    if (!talk->is_answered && talk->asked_ms && now - talk->asked_ms >= ANSWER_MS &&
        now - LOAD(page->answered_ms) >= ANSWER_MS) {
        STORE(page->silent, 1);
    }
    return !talk->is_answered && !LOAD(page->silent);
}

/* Only the supervisor knows what a call is worth. Until it answers, the call is taken for one that waits briefly. */
static int64_t end_of_unanswered_wait(struct page *page, int64_t now)
{
    int64_t share_ms = (now - LOAD(page->started_ms)) / BRIEF_SHARE;
    return LOAD(page->holds_all) ? 0 : now + (share_ms > TRYING_MS ? share_ms : TRYING_MS);
}

static bool ask_to_hold(struct page *page, struct hold *hold, struct conversation *talk)
{
    int64_t now = now_ms();
    hold->began_ms = hold->began_ms ? hold->began_ms : now;
    if (!may_keep_waiting(page, hold, now) && !awaits_remedy(page, talk, now)) {
        return false;
    }
    /* Cancelled in the middle, the thread would leave the supervisor thinking that it still waits. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &talk->cancel_state);
    talk->asked_ms = now;
    talk->brief_until_ms = end_of_unanswered_wait(page, now);
    talk->request.flags |= must_relay() ? REQUEST_KEEPS_GIL : 0;
    talk->channel = channel_open();
    return talk->channel >= 0 && channel_send(talk->channel, &talk->request, REQUEST_HOLD);
}

static void take_part_in_move(const struct hold *hold, struct conversation *talk, size_t length)
{
    bool done = false;
    if (talk->answer[0] == ANSWER_FREEZE) {
        done = talk->has_frozen = talk->has_frozen || (!hold->is_mapped && freeze(hold->fd));
    } else if (talk->has_frozen) {
        const char *target = talk->answer + 1;
        size_t link_at = strlen(target) + 2;
        done =
            talk->answer[0] == ANSWER_SWITCH && link_at < length && switch_to(hold->fd, target, talk->answer + link_at);
        talk->has_frozen = false;
        thaw();
    }
    if (talk->answer[0] != ANSWER_THAW) {
        channel_send(talk->channel, &talk->request, done ? REQUEST_DONE : REQUEST_REFUSED);
    }
}

static bool has_moved(const struct hold *hold, const struct conversation *talk)
{
    struct file_stat file_stat;
    return stat_of_fd(hold->fd, &file_stat) && !is_same_file(&file_stat, &talk->file_stat);
}

/* Hundreds of calls that all try often would leave the remedy no core. */
static int retry_ms(struct page *page)
{
    int64_t spread_ms = RETRY_MS * (1 + LOAD(page->held_calls) / 8);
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

static void follow_answer(struct page *page, const struct hold *hold, struct conversation *talk, size_t length)
{
    char answer = talk->answer[0];
    if (answer == ANSWER_SHOW) {
        relay(talk->answer + 1, length - 1);
        return;
    }
    if (!talk->is_answered) {
        talk->is_answered = true;
        STORE(page->answered_ms, now_ms());
    }
    if (answer == ANSWER_TRYING || answer == ANSWER_WAIT) {
        talk->trying_until_ms = answer == ANSWER_TRYING ? now_ms() + TRYING_MS : 0;
        const char *numbers = talk->answer + 1;
        talk->brief_until_ms = take_number(&numbers);
        talk->cache_path_bytes = (size_t)take_number(&numbers);
    }
    bool is_about_move = answer == ANSWER_FREEZE || answer == ANSWER_THAW || answer == ANSWER_SWITCH;
    if (is_about_move && !has_moved(hold, talk)) {
        take_part_in_move(hold, talk, length);
    }
}

static bool may_try_now(struct page *page, const struct conversation *talk)
{
    if (talk->has_frozen || talk->request.error == EFBIG) {
        return false; /* only a move can help it */
    }
    return now_ms() >= LOAD(page->paused_until_ms);
}

static bool wait_for_next_try(struct hold *hold, struct conversation *talk)
{
    struct page *page;
    while ((page = acting_page())) {
        int64_t now = now_ms();
        if (!may_keep_waiting(page, hold, now) && !awaits_remedy(page, talk, now)) {
            break;
        }
        ssize_t length = channel_receive(talk->channel, talk->answer, sizeof talk->answer, retry_ms(page));
        if (length < 0 || (length > 0 && talk->answer[0] == ANSWER_FAIL)) {
            break;
        }
        if (length > 0) {
            follow_answer(page, hold, talk, (size_t)length);
        }
        if (has_moved(hold, talk)) {
            if (LOAD(switch_count) == talk->switches_before) {
                break; /* the job has given the descriptor to another file, which must not get these bytes */
            }
            hold_end(hold);
            return true;
        }
        if (may_try_now(page, talk)) {
            return true;
        }
    }
    return false;
}

/* The last file whose early hold brought no room, and when that began. */
static uint64_t waited_inode;
static int64_t waited_since_ms;

bool has_waited_in_vain(struct page *page, const struct file_stat *file)
{
    return page && LOAD(waited_inode) == file->inode && file->inode && (LOAD(page->given_up) || !LOAD(page->wait_ms));
}

/* Whether the call is to be tried again, because room may have come. */
static bool wait_for_room(struct hold *hold, struct conversation *talk)
{
    struct page *page = acting_page();
    if (!may_hold(page, hold, talk)) {
        return false;
    }
    if (!talk->asked_ms && !ask_to_hold(page, hold, talk)) {
        return false;
    }
    return wait_for_next_try(hold, talk);
}

/* An early hold that ends is no failure yet: its call is still to be made, and its time counts when that fails. */
static void stop_waiting(struct hold *hold, struct conversation *talk)
{
    bool was_brief = is_brief_wait_over(talk, now_ms());
    if (hold->is_early) {
        STORE(waited_since_ms, hold->began_ms);
        STORE(waited_inode, talk->file_stat.inode);
    } else {
        if (has_waited_in_vain(guard_page(), &talk->file_stat)) {
            hold->began_ms = LOAD(waited_since_ms);
        }
        talk->request.held_ms = hold->began_ms ? now_ms() - hold->began_ms : 0;
        report_failure(talk);
    }
    if (was_brief) {
        note_refusal(&talk->request, talk->cache_path_bytes);
    }
}

static bool hold_for_room(struct hold *hold, int error)
{
    if (!hold->conversation) {
        hold->conversation = describe(hold);
    }
    struct conversation *talk = hold->conversation;
    if (!talk) {
        return false;
    }
    talk->request.error = error;
    bool may_be_late = is_remote(talk->kind) && hold->fd >= 0 && !hold->is_own_error; /* and must then be reported */
    bool is_repeat = !talk->asked_ms && !may_be_late && was_just_refused(&talk->request);
    if (!is_repeat) {
        if (wait_for_room(hold, talk)) {
            return true;
        }
        stop_waiting(hold, talk);
    }
    hang_up(talk);
    hold->conversation = NULL;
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
    struct conversation *talk = hold->conversation;
    if (talk) {
        int saved = errno;
        channel_send(talk->channel, &talk->request, REQUEST_RESUMED);
        hang_up(talk);
        hold->conversation = NULL;
        errno = saved;
    }
}

struct conversation *describe_fd(const char *call, int fd)
{
    int saved = errno;
    struct hold hold = HOLD_ON_FD(call, fd);
    struct conversation *talk = fd < 0 ? NULL : describe(&hold);
    errno = saved;
    return talk;
}

void report_final_error(struct conversation *talk, int error)
{
    if (talk) {
        int saved = errno;
        if (is_room_error(error)) {
            talk->request.error = error;
            talk->request.flags |= REQUEST_LATE;
            report_failure(talk);
        }
        hang_up(talk);
        errno = saved;
    }
}
