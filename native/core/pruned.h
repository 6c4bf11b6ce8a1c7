/* Lets a job remove a checkpoint that `--keep` has already deleted. A job that rotates its own saves comes to remove
 * them later, and most such code dies of ENOENT; in a roomy run that call would have succeeded.
 *
 * The shared state holds a key for each deleted path, and for a folder a second one, with a slash at the end.
 * Each function takes the result of a call, and returns what the job is to get. A failure keeps its errno. */
#ifndef ELBOWROOM_PRUNED_H
#define ELBOWROOM_PRUNED_H

#include "base/sys.h"

/* A removal succeeds once for each deleted path, and until then for any name within a deleted folder. */
int removal_of_pruned(int result, int folder, const char *name);

/* shutil.rmtree calls lstat and open before it removes anything, so these two show an empty folder. stat and opendir
 * still fail: a job that wants to read the save must not take it for an empty one. */
int lstat_of_pruned(int result, const char *name, struct stat *status);
int open_of_pruned(int result, int folder, const char *name, int flags);

#endif
