/* What this process has mapped, from /proc/self/maps. */
#ifndef ELBOWROOM_MAPS_H
#define ELBOWROOM_MAPS_H

#include "base/sys.h"

#define MAPS_LINE_BYTES (5 * PATH_MAX)

struct mapping {
    uintptr_t start;
    uintptr_t end;
    int64_t offset;
    int protection;
    bool is_shared;
    bool writes_to_file;
    bool is_cut;           /* `visit_mappings` gives only a part of it */
    struct file_stat file; /* only its device and inode */
    char *path;
};

/* The mapping's path points into `buffer`. */
bool find_mapping(uintptr_t address, char buffer[MAPS_LINE_BYTES], struct mapping *mapping);

/* Calls `visit` on each mapping in a range, cut to fit it. That may change the one that it is given. False when the
 * mappings cannot be read. */
bool visit_mappings(uintptr_t start, uintptr_t end, void (*visit)(const struct mapping *piece, void *context),
                    void *context);

/* Reads digits, and moves past the character after them. */
uint64_t read_number(char **text, unsigned base);

/* Also true when that cannot be found out. */
bool is_mapped_here(const struct file_stat *file);

#endif
