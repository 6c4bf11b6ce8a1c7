/* Finds the real path of a file that was just made. /proc knows it, but asking takes a fifth as long as making the
 * file. So in a burst of files in one folder, /proc is asked now and then whether the name as given leads through a
 * link. */
#ifndef ELBOWROOM_NEW_PATHS_H
#define ELBOWROOM_NEW_PATHS_H

#include "core/link.h"

/* As path_of_fd. `name` is absolute or relative to the working folder, and its last part was no link. */
bool path_of_new_file(struct shared_state *page, int fd, const char *name, const struct file_stat *file, char *path);

#endif
