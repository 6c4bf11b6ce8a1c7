/* Tells the supervisor what the job does to files, through the ring. A full ring drops and counts; only where a
 * flag allows remedies, which need every event, does the job first wait for a supervisor that is still reading.
 * All of these keep errno. */
#ifndef ELBOWROOM_EVENTS_H
#define ELBOWROOM_EVENTS_H

#include "core/link.h"

/* Whether the run may have written a file of this base name. Spares the supervisor a data set's million reads. */
bool is_watched(const char *path);
void watch_name(const char *path);

void post_event(enum event_kind kind, int flags, const struct file_stat *file_stat, const char *path,
                const char *other);
void report_name(enum event_kind kind, int flags, int folder, const char *name, const char *other);
void report_pair(enum event_kind kind, int flags, int from_folder, const char *from, int to_folder, const char *to);

/* What a name led to just before it was opened. */
enum novelty {
    OLD_FILE,
    NEW_NAME,        /* nothing had that name */
    NEW_BEHIND_LINK, /* a symlink had, which led nowhere */
};

/* After a successful open. */
void report_open(int fd, int folder, const char *name, int open_flags, enum novelty novelty);

#endif
