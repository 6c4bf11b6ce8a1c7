/* When this process last got INT or TERM, either of which ends its holds. */
#ifndef ELBOWROOM_INTERRUPTS_H
#define ELBOWROOM_INTERRUPTS_H

#include "base/sys.h"
#include "protocol.h"

void note_interrupt(void);

/* Whether this process has handled INT or TERM during a hold that began at `began_ms`, or shortly before it. */
bool was_interrupted(struct shared_state *page, int64_t began_ms);
bool was_interrupted_since(int64_t since_ms);
void forget_interrupt(void);

#endif
