/* Calls that the mover has a thread make in the place of one of its own. Both run on that thread's stack, as a signal
 * handler would, and leave errno alone. */
#ifndef ELBOWROOM_REDO_H
#define ELBOWROOM_REDO_H

#include "protocol.h"

/* A raw madvise or mremap on moved memory, which the filter has kept from the kernel. */
void redo_call(struct call *call);

/* A call that was ending with a positive result as its thread was stopped. If the stop cut it short, does the rest. */
void finish_call(struct call *call);

#endif
