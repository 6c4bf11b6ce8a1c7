/* Puts another file behind the descriptors that this process has for one, while it is being written. */
#ifndef ELBOWROOM_MOVE_H
#define ELBOWROOM_MOVE_H

#include "base/sys.h"

#define MOST_DESCRIPTORS 16

struct descriptor_set {
    int count;
    int fds[MOST_DESCRIPTORS];
    int replacements[MOST_DESCRIPTORS]; /* the same number for descriptors that share a position */
};

/* False when there may be more than the set holds, or when the process has more than `most_descriptors` descriptors. */
bool find_descriptors(const struct file_stat *file, struct descriptor_set *set, int most_descriptors);

/* Also true when that cannot be found out. */
bool has_locks(const struct descriptor_set *set);

/* Two steps, so that all that can fail is over before anything changes. */
bool open_replacements(struct descriptor_set *set, const char *path);
void close_replacements(struct descriptor_set *set, bool put_in_place);

extern int frozen_by;

static inline bool is_anything_frozen(void)
{
    return __atomic_load_n(&frozen_by, __ATOMIC_RELAXED) != 0;
}

/* Keeps this process's other threads from writing to one file. */
bool stop_other_writers(int fd);
void wait_while_frozen(int fd);
void thaw(void);

/* The job's half of a spill in mid-write; the supervisor copies the file between the two. */
bool freeze(int fd);
bool switch_to(int fd, const char *target, const char *link); /* `link` is empty for a nameless file */
extern int switch_count;                                      /* goes up just before the descriptors change */

void spoil_freeze(void); /* after a fork, the child has the old file too */

#endif
