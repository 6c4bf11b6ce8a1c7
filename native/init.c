/* Attaching to a supervisor, at load time or from a running process, and what a fork does to our state. */
#include <pthread.h>
#include <stdlib.h>

#include "base/hooks.h"
#include "core/descriptors.h"
#include "core/hold.h"
#include "core/interrupts.h"
#include "core/link.h"
#include "core/move.h"
#include "core/rlimits.h"
#include "hooks/semaphores.h"
#include "hooks/signals.h"
#include "hooks/streams.h"
#include "paging/port.h"
#include "paging/stubs.h"
#include "shm/lift.h"
#include "shm/segments.h"

/* Returns whether the process is now guarded. */
EXPORT int elbowroom_attach(const char *socket_name, const char *page_path)
{
    struct shared_state *page = find_supervisor(socket_name, page_path);
    if (!page) {
        return false;
    }
    static bool was_attached;
    if (was_attached) { /* a process that has just started need not touch the table's pages */
        forget_descriptors();
    }
    was_attached = true;
    STORE(attached_page, page);
    drop_inherited_file_limit(page);
    take_over_stdio();
    take_over_signals();
    describe_stubs();
    open_port(page, !sandbox.has_other_pids);
    return true;
}

/* Every hook passes straight through from here on. */
EXPORT void elbowroom_detach(void)
{
    STORE(attached_page, NULL);
    close_port();
}

static void in_child_after_fork(void)
{
    claim_memory();
    thaw();
    forget_interrupt();
    forget_segments();
    forget_lifts();
    memset(port.remapping, 0, sizeof port.remapping);
    int saved = errno;
    open_port(guard_page(), !sandbox.has_other_pids);
    errno = saved;
}

__attribute__((constructor)) static void on_load(void)
{
    int saved = errno;
    claim_memory();
    prepare_hooks();
    if (has_glibc()) {
        pthread_atfork(NULL, spoil_freeze, in_child_after_fork);
        guard_semaphores_across_fork();
        watch_exit();
    }
    elbowroom_attach(getenv("ELBOWROOM_SOCKET"), getenv("ELBOWROOM_PAGE"));
    errno = saved;
}
