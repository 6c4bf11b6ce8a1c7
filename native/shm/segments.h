/* The names that the job makes in the real /dev/shm, so that none is stranded. */
#ifndef ELBOWROOM_SEGMENTS_H
#define ELBOWROOM_SEGMENTS_H

#include "base/sys.h"

#define SHM_FOLDER "/dev/shm/"
#define SHM_PATH_BYTES (sizeof SHM_FOLDER + NAME_MAX + 1)

bool shm_path(const char *prefix, const char *name, char path[SHM_PATH_BYTES]);
void note_segment(const char *path, const struct file_stat *file_stat);
void note_temporary(int fd, const char *path);             /* NCCL makes its segments by mkstemp */
bool is_newest_segment(const struct file_stat *file_stat); /* the last that this process made by shm_open or sem_open */
bool is_newest_tensor(const struct file_stat *file_stat);  /* the same, among torch's */
int unlink_segment(int (*real)(const char *), const char *prefix, const char *name);
void forget_segments(void);
void watch_exit(void);
void note_exit(int status, void *unused); /* for _exit, which runs no handlers */

#endif
