/* Asks the supervisor for a place: the backing of something that does not fit in /dev/shm. */
#ifndef ELBOWROOM_PLACES_H
#define ELBOWROOM_PLACES_H

#include "core/link.h"

#define PLACE_BYTES 256 /* a link that fits in a full tmpfs has at most 127 */

struct place {
    int channel;
    struct request request;
    char answer[PLACE_BYTES]; /* ANSWER_PLACE, the backing's path, a null, and a spare name for the link to it */
};

/* The path of the backing for `place->request`, or NULL. The supervisor keeps it for as long as a link names it. */
const char *ask_for_place(struct place *place);
void leave_place(struct place *place, bool is_used);

/* Puts a link to `backing`, which ask_for_place returned, in the place of `path`, if that still names `file`. */
bool replace_name(const char *path, const char *backing, const struct file_stat *file);

#endif
