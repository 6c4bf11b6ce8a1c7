/* Lifts the cap on /dev/shm. What the real one cannot hold gets its backing from the supervisor, and its name there
 * becomes a symlink: for a segment to a descriptor of the supervisor's (see supervisor/shm/links.py), and for a file
 * into a spill store. Such a link takes no block, so it fits in a full tmpfs, and the kernel goes on doing what POSIX
 * asks of names: O_EXCL, unlink while open, renames, listings. To the job the link looks like a file; see
 * hooks/disguise.c. Whatever this folder offers keeps errno, unless it returns a descriptor. */
#ifndef ELBOWROOM_LIFT_H
#define ELBOWROOM_LIFT_H

#include "core/descriptors.h"

void prepare_segment(int fd, const struct file_stat *file_stat, off_t end, bool takes_blocks);
bool has_its_pages(int fd, const struct file_stat *file_stat); /* all of them, from prepare_segment */
/* False when a lifted file's RAM or disk is short as well. */
bool prepare_shm_write(int fd, enum file_kind kind, const struct file_stat *file_stat, off_t offset, size_t bytes);
void begin_shm_write(void); /* no lift runs between these two */
void end_shm_write(void);
void forget_lifts(void);
bool lift_full_file(int fd, int64_t need_bytes);
bool lift_at_birth(int fd);

#endif
