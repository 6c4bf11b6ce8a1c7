/* Waiting for room. A hook tries its call, and asks hold_again after each failure:
 *
 *     struct hold hold = HOLD_ON_FD("write", fd);
 *     while ((result = call()) < 0 && hold_again(&hold, errno)) {
 *     }
 *     hold_end(&hold);
 */
#ifndef ELBOWROOM_HOLD_H
#define ELBOWROOM_HOLD_H

#include "core/link.h"

struct connection;

struct hold {
    const char *call;
    int fd;     /* -1 for a call on a name */
    int folder; /* what `name` is relative to */
    const char *name;
    int64_t need_bytes;
    bool is_write;
    off_t offset; /* of a write; negative for the file position */
    bool is_mapped;
    bool is_early;     /* the call has not failed yet, and will be made whatever comes of this */
    bool is_own_error; /* on a remote file: every earlier write is known to have landed */
    bool was_late;     /* set when the error was passed on because it may be an earlier write's */
    int idle_tries;    /* see raise_file_limit */
    int64_t began_ms;
    struct connection *connection;
};

#define HOLD_ON_FD(call_name, descriptor) {.call = (call_name), .fd = (descriptor)}
#define HOLD_ON_NAME(call_name, at, path) {.call = (call_name), .fd = -1, .folder = (at), .name = (path)}

/* True: try again. False: the job gets `error`, which is also left in errno. */
bool hold_again(struct hold *hold, int error);

/* Whether an early hold of this file has just ended without room, so that another would too. */
bool has_waited_in_vain(struct shared_state *page, const struct file_stat *file);

/* Keeps errno. A call that has made progress may hold again afterwards, and keeps its first deadline. */
void hold_end(struct hold *hold);

/* For a call on a name that fails with -1. Leaves errno as the call alone would have. */
#define RETRY_ON_NAME(result, call_name, at, path, attempt)                                                            \
    do {                                                                                                               \
        int errno_before = errno;                                                                                      \
        struct hold name_hold = HOLD_ON_NAME(call_name, at, path);                                                     \
        while (wait_out_pause(), ((result) = (attempt)) < 0 && hold_again(&name_hold, errno)) {                        \
            errno = errno_before;                                                                                      \
        }                                                                                                              \
        hold_end(&name_hold);                                                                                          \
    } while (0)

/* For calls that must never be tried again. `describe_fd` comes first, since close takes the descriptor with it. */
struct connection *describe_fd(const char *call, int fd);
void report_final_error(struct connection *connection, int error); /* 0: no error. Keeps errno. */

#endif
