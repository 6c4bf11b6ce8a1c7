/* madvise and mremap on moved memory. To the kernel that is a private mapping of a file: dropping its pages brings the
 * file's old data back, and growing it shows more of the file. These give the job what its own memory would have.
 *
 * Both return the kernel's kind of result, and may change errno. */
#ifndef ELBOWROOM_MOVED_H
#define ELBOWROOM_MOVED_H

#include "base/sys.h"

/* Follows the kernel's own madvise, which gave `result`. In that order, no move can slip in between the two. */
long complete_advice(uintptr_t start, size_t bytes, int advice, long result);

/* Stands in for the whole of an mremap. */
long remap(uintptr_t start, size_t old_bytes, size_t new_bytes, int flags, uintptr_t wanted);

#endif
