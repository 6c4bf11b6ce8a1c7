/* Redirects the calls that one loaded library makes. No other library's calls change. */
#ifndef ELBOWROOM_GPU_IMPORTS_H
#define ELBOWROOM_GPU_IMPORTS_H

#include <link.h>
#include <stdbool.h>

/* By its file's name, without the folder. */
bool find_library(const char *name, struct dl_phdr_info *library);
/* Sets `real` first. False if the library has no such import, or another tool has taken it. */
bool redirect_import(const struct dl_phdr_info *library, const char *name, void *hook, void *real);
/* Replaces each copy of a function's address that the library keeps in its variables. */
void redirect_pointers(const struct dl_phdr_info *library, void *function, void *hook);

#endif
