#include "core/interrupts.h"

/* A process that is saving its work after TERM has about this long before KILL, and should not spend it waiting. */
#define DYING_MS 30000

static int64_t interrupted_ms;

void note_interrupt(void)
{
    STORE(interrupted_ms, now_ms());
}

bool was_interrupted(struct shared_state *page, int64_t began_ms)
{
    int64_t at_ms = LOAD(interrupted_ms);
    return at_ms && at_ms >= LOAD(page->holds.rearmed_ms) && at_ms > began_ms - DYING_MS;
}

bool was_interrupted_since(int64_t since_ms)
{
    return LOAD(interrupted_ms) >= since_ms;
}

void forget_interrupt(void)
{
    STORE(interrupted_ms, 0);
}
