/* Raises the soft limits on open files and processes when a call meets them. All of these keep errno. */
#ifndef ELBOWROOM_RLIMITS_H
#define ELBOWROOM_RLIMITS_H

#include <sys/resource.h>

#include "core/link.h"

/* After EMFILE. True: try again. `idle_tries` starts at 0 for each call. */
bool raise_file_limit(int *idle_tries);

/* For a call that makes descriptors and can be tried again. Leaves errno as the last try alone would have. */
#define RETRY_PAST_FILE_LIMIT(has_failed)                                                                              \
    do {                                                                                                               \
        int errno_at_first = errno;                                                                                    \
        int idle_tries = 0;                                                                                            \
        while ((has_failed) && errno == EMFILE && raise_file_limit(&idle_tries)) {                                     \
            errno = errno_at_first;                                                                                    \
        }                                                                                                              \
    } while (0)

/* At a program's start, however it was started: puts back a limit that was raised for a Python ancestor. A program that
 * is Python itself raises it again when it has to. May change errno. */
void drop_inherited_file_limit(struct shared_state *page);

/* A limit that is raised on the chance that a call needs it, and put back if it did not. `lent` is 0 if none was. */
struct loan {
    __rlimit_resource_t resource;
    rlim_t before;
    rlim_t lent;
};

/* Whether this process may raise its limit on open files at all. */
bool can_raise_file_limit(void);

/* Around a call that takes up to `count` descriptors and cannot be tried again. */
struct loan lend_descriptors(int count);
void end_descriptor_loan(struct loan loan);

/* Around a second try after EAGAIN, which other limits give too. */
struct loan lend_processes(void);
void end_process_loan(struct loan loan, bool has_helped);

#endif
