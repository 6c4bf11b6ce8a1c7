/* Gives a torch tensor that does not fit in /dev/shm memory of the process's own, without asking the supervisor.
 *
 * torch makes a segment, sizes it and maps it. Before anyone else learns the name, it then either unlinks the name and
 * passes the descriptor on, as it does by default, or closes the descriptor and passes the name on. Only in the second
 * case does the name have to lead to the memory. So the name stays on the empty file in /dev/shm, and the supervisor
 * takes the memory over only if the descriptor is closed first. All of these keep errno. */
#ifndef ELBOWROOM_OWN_TENSORS_H
#define ELBOWROOM_OWN_TENSORS_H

#include "base/sys.h"

/* For a new, empty tensor. False unless this process has unlinked one of its tensors before, and no other is between
 * its sizing and its unlink. */
bool give_own_memory(int fd, const struct file_stat *file_stat);
void note_unlinked_segment(const char *path);
void forget_own_tensors(void);

extern int own_tensor_fd; /* negative when there is none */
void hand_over_own_tensor(int fd);

static inline void before_closing(int fd)
{
    if (fd >= 0 && fd == LOAD(own_tensor_fd)) {
        hand_over_own_tensor(fd);
    }
}

#endif
