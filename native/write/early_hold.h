/* A save that cannot fit waits before it has taken the disk's last megabytes, but only while a program whose writes we
 * cannot hold has files open on that disk. It cannot fit if the rest of the file, going by the same file of the saves
 * before, or the one call, is more than is free. */
#ifndef ELBOWROOM_EARLY_HOLD_H
#define ELBOWROOM_EARLY_HOLD_H

#include "core/hold.h"
#include "write/attempt.h"

static inline bool must_spare_room(struct shared_state *page)
{
    return page && LOAD(page->early_holds.spared_devices[0]);
}

/* Never fails the call: when the wait is over, it is made, and meets the real error if there is one. */
void wait_if_it_cannot_fit(const struct transfer *transfer, struct hold *hold);

#endif
