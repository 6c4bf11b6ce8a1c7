/* The symlinks that name lifted segments. */
#ifndef ELBOWROOM_LIFTED_LINKS_H
#define ELBOWROOM_LIFTED_LINKS_H

#include <stdbool.h>

bool make_link(const char *backing, const char *path);
bool is_lifted_text(const char *text);                          /* of any supervisor's link */
bool clear_stale_link(int folder, const char *path, int flags); /* after a failed open: is it worth repeating? */
int lifted_slot(int folder, const char *path); /* -1 but for the last name of one of our supervisor's segments */
void release_lifted(int slot);

#endif
