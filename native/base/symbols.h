/* Reads a loaded object's symbols without the loader, so with no lock and no allocation. */
#ifndef ELBOWROOM_SYMBOLS_H
#define ELBOWROOM_SYMBOLS_H

#include <link.h>
#include <stdbool.h>
#include <stdint.h>

/* What an object's dynamic section points to. A table that it lacks is NULL. */
struct dynamic_tables {
    uintptr_t base;
    ElfW(Sym) * symbols;
    const char *names;
    const uint32_t *hash;
    const ElfW(Half) * versions;
    const ElfW(Rela) * relocations[2]; /* those for data, and those for calls */
    size_t relocation_bytes[2];
};

/* False if the object has no symbols. */
bool read_dynamic_tables(const struct dl_phdr_info *object, struct dynamic_tables *tables);

/* The object's definitions of `name`, one for each version: the first if `previous` is NULL, and NULL after the last.
 * Needs `tables->hash`. */
ElfW(Sym) * next_definition(const struct dynamic_tables *tables, const char *name, const ElfW(Sym) * previous);

/* Whether this is the version that a program gets when it is linked today. */
bool is_default_version(const struct dynamic_tables *tables, const ElfW(Sym) * symbol);

#endif
