/* Calls that start a process or a thread, and so can meet the limit on processes. */
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>

#include "base/hooks.h"
#include "core/link.h"
#include "core/rlimits.h"
#include "hooks/programs.h"

/* The second try is made even with nothing to lend, since another thread may have just raised the limit. */
#define RETRY_PAST_PROCESS_LIMIT(attempt, was_refused, has_started)                                                    \
    do {                                                                                                               \
        int errno_before = errno;                                                                                      \
        attempt;                                                                                                       \
        if ((was_refused) && acting_page()) {                                                                          \
            struct loan loan = lend_processes();                                                                       \
            errno = errno_before;                                                                                      \
            attempt;                                                                                                   \
            end_process_loan(loan, has_started);                                                                       \
        }                                                                                                              \
    } while (0)

HOOK(pid_t, fork, (void))
{
    pid_t pid;
    RETRY_PAST_PROCESS_LIMIT(pid = REAL(fork)(), pid < 0 && errno == EAGAIN, pid >= 0);
    return pid;
}

HOOK(int, pthread_create, (pthread_t * thread, const pthread_attr_t *settings, void *(*start)(void *), void *argument))
{
    int error;
    RETRY_PAST_PROCESS_LIMIT(error = REAL(pthread_create)(thread, settings, start, argument), error == EAGAIN, !error);
    return error;
}

#define SPAWN(name, prepare)                                                                                           \
    HOOK(int, name,                                                                                                    \
         (pid_t * pid, const char *program, const posix_spawn_file_actions_t *actions,                                 \
          const posix_spawnattr_t *settings, char *const *arguments, char *const *environment))                        \
    {                                                                                                                  \
        bool is_unseen = prepare(program, environment, 0);                                                             \
        int error;                                                                                                     \
        RETRY_PAST_PROCESS_LIMIT(error = REAL(name)(pid, program, actions, settings, arguments, environment),          \
                                 error == EAGAIN, error != EAGAIN);                                                    \
        if (is_unseen && !error && pid) {                                                                              \
            report_unseen(program, *pid);                                                                              \
        }                                                                                                              \
        return error;                                                                                                  \
    }

SPAWN(posix_spawn, before_start)
SPAWN(posix_spawnp, before_search)

/* Some versions of glibc report any failure to start the shell as ENOMEM. */
HOOK(FILE *, popen, (const char *command, const char *mode))
{
    before_start("/bin/sh", environ, 0);
    FILE *stream;
    RETRY_PAST_PROCESS_LIMIT(RETRY_PAST_FILE_LIMIT(!(stream = REAL(popen)(command, mode))),
                             !stream && (errno == EAGAIN || errno == ENOMEM), stream != NULL);
    return stream;
}
