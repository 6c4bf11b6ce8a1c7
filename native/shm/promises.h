/* Counts the room in /dev/shm that segments were sized for and have not touched, which statfs shows as free. The job
 * only ever adds to the count. The supervisor takes off what has been touched or removed, when the count is in the way.
 */
#ifndef ELBOWROOM_PROMISES_H
#define ELBOWROOM_PROMISES_H

#include "core/link.h"

int64_t promised_bytes(struct shared_state *page);
bool find_room(struct shared_state *page, int64_t free_bytes, int64_t bytes, bool is_promise);

#endif
