/* The calls whose brief wait has just run out. A job that ignores such an error may meet it again thousands of times a
 * second, and must not pay for a connection to the supervisor each time. */
#ifndef ELBOWROOM_REFUSALS_H
#define ELBOWROOM_REFUSALS_H

#include "base/sys.h"
#include "protocol.h"

/* For a second, the like of this call is refused for the same file, or for all in the cache that the first
 * `cache_path_bytes` of its path name. */
void note_refusal(const struct request *request, size_t cache_path_bytes);
bool was_just_refused(const struct request *request);

#endif
