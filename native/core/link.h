/* The link to the supervisor: the shared page, and the socket. */
#ifndef ELBOWROOM_LINK_H
#define ELBOWROOM_LINK_H

#include "base/sys.h"
#include "protocol.h"

/* How long a live supervisor gets to answer before the job goes on without it. */
#define ANSWER_MS 3000

extern struct shared_state *attached_page;

/* Maps the page and keeps the socket's address. NULL when there is no such supervisor. */
struct shared_state *find_supervisor(const char *socket_name, const char *page_path);

/* What a sandbox keeps from this process. Set when it attaches. */
extern struct sandbox {
    bool has_no_links;    /* the supervisor's descriptors cannot be opened through /proc */
    bool has_other_pids;  /* it is in a pid namespace below the supervisor's */
    bool has_other_paths; /* it has mounts of its own, so only holds are for it */
} sandbox;

/* This process's id as the supervisor knows it; 0 if it does not say. Keeps errno. */
int64_t outer_pid(void);

/* NULL when this process is not guarded. A page is never unmapped, so the pointer stays good. */
static inline struct shared_state *guard_page(void)
{
    struct shared_state *page = LOAD(attached_page);
    return page && !LOAD(page->closed) ? page : NULL;
}

/* As guard_page, but also NULL under --observe. */
static inline struct shared_state *acting_page(void)
{
    struct shared_state *page = guard_page();
    return page && !LOAD(page->observe) ? page : NULL;
}

/* Before any call on a name. The pause takes milliseconds, and is what keeps the job from opening a file in the instant
 * when a remedy replaces it, on filesystems that have no leases. Keeps errno. */
void wait_out_pause(void);

/* The job's half of the handshake by which a remedy gets freed room to itself. A call that takes room is counted while
 * it is under way; the supervisor begins a pause, and then waits for the count to reach 0. Both keep errno.
 *
 * `begin_write` returns false when it has waited out a pause instead, and must be called again. */
#define NO_TICKET (-1)
bool begin_write(int64_t *ticket);
void end_write(int64_t ticket);

static inline bool must_count_writes(struct shared_state *page)
{
    return page && LOAD(page->can_move);
}

/* True between vfork and exec, when this memory is the parent's. */
bool is_borrowing_memory(void);
void claim_memory(void); /* at load, and after a fork */

/* Files that Python writes if it can, and does without otherwise. */
bool is_bytecode_cache(const char *path);

/* Every request or hold has a connection of its own, so there is no state to repair after fork, the job cannot close a
 * descriptor that we rely on, and a dead supervisor shows at once. Returns -1 when nobody of this user listens. */
int channel_open(void);
bool channel_send(int channel, struct request *request, enum request_type type);

/* The answer's length; 0 when there is none yet or a signal came; -1 when the supervisor has gone. */
ssize_t channel_receive(int channel, char *answer, size_t size, int timeout_ms);

/* Waits ANSWER_MS for an answer, and not at all once the supervisor has let that time pass. */
ssize_t channel_await(struct shared_state *page, int channel, char *answer, size_t size);

#endif
