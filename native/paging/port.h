/* The port: the place in each process through which the mover (supervisor/mover/) works on it. The mover stops the
 * process, writes its pages to files, and has one of its own threads map them. docs/internals/memory.md has the whole.
 *
 * Invariants:
 *   port.is_busy       => one thread runs `serve_mover`, and every other is stopped or in `elbowroom_park`
 *   a moved mapping    => port.generation != 0, and the filter of filter.c is in force
 *   in port.remapping  => the mover lets that thread finish before it moves anything
 *
 * A thread that the mover has taken over always has a frame with its own registers, and stands at a stub that ends by
 * loading them. So it goes on by itself if the mover dies. */
#ifndef ELBOWROOM_PORT_H
#define ELBOWROOM_PORT_H

#include "base/sys.h"
#include "protocol.h"

extern struct port port __attribute__((visibility("hidden")));

/* Makes this process known to the run's mover, and lets that one trace it. At load, and after a fork. */
void open_port(struct shared_state *page, bool has_own_pid);
void close_port(void);

/* A system call that the filter lets through. Returns the kernel's own result, and touches neither errno nor any other
 * thread-local storage. Only for calls of up to five arguments, since the sixth is the pass. */
long unfiltered_call(long number, long first, long second, long third, long fourth, long fifth);

static inline bool is_error(long result)
{
    return result < 0 && result > -4096;
}

#endif
