#include "base/symbols.h"

#include <string.h>

#define HIDDEN_VERSION 0x8000

static void read_entry(const ElfW(Dyn) * entry, struct dynamic_tables *tables)
{
    /* The loader has made the addresses absolute, except where the dynamic section is read-only. */
    uintptr_t value = entry->d_un.d_ptr;
    void *address = (void *)(value < tables->base ? value + tables->base : value);
    switch (entry->d_tag) {
    case DT_SYMTAB:
        tables->symbols = address;
        break;
    case DT_STRTAB:
        tables->names = address;
        break;
    case DT_GNU_HASH:
        tables->hash = address;
        break;
    case DT_VERSYM:
        tables->versions = address;
        break;
    case DT_RELA:
    case DT_JMPREL:
        tables->relocations[entry->d_tag == DT_JMPREL] = address;
        break;
    case DT_RELASZ:
    case DT_PLTRELSZ:
        tables->relocation_bytes[entry->d_tag == DT_PLTRELSZ] = value;
        break;
    default:
        break;
    }
}

bool read_dynamic_tables(const struct dl_phdr_info *object, struct dynamic_tables *tables)
{
    *tables = (struct dynamic_tables){.base = object->dlpi_addr};
    for (int i = 0; i < object->dlpi_phnum; i++) {
        if (object->dlpi_phdr[i].p_type == PT_DYNAMIC) {
            const ElfW(Dyn) *entry = (const void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
            for (; entry->d_tag != DT_NULL; entry++) {
                read_entry(entry, tables);
            }
        }
    }
    return tables->symbols && tables->names;
}

static uint32_t gnu_hash(const char *name)
{
    uint32_t digest = 5381;
    for (; *name; name++) {
        digest = digest * 33 + (unsigned char)*name;
    }
    return digest;
}

/* A GNU hash table is four numbers, a Bloom filter, the buckets, and the hash of each symbol from `first_hashed` on.
 * A bucket is the index of its first symbol, and the lowest bit of a hash marks its last. */
ElfW(Sym) * next_definition(const struct dynamic_tables *tables, const char *name, const ElfW(Sym) * previous)
{
    uint32_t bucket_count = tables->hash[0];
    uint32_t first_hashed = tables->hash[1];
    const uint32_t *buckets = tables->hash + 4 + tables->hash[2] * (sizeof(ElfW(Addr)) / sizeof(uint32_t));
    const uint32_t *hashes = buckets + bucket_count;
    uint32_t digest = gnu_hash(name);
    uint32_t index = bucket_count ? buckets[digest % bucket_count] : STN_UNDEF;
    for (; index != STN_UNDEF; index++) {
        ElfW(Sym) *symbol = &tables->symbols[index];
        uint32_t hash = hashes[index - first_hashed];
        bool is_candidate = (hash | 1) == (digest | 1) && (!previous || symbol > previous);
        if (is_candidate && symbol->st_shndx != SHN_UNDEF && !strcmp(tables->names + symbol->st_name, name)) {
            return symbol;
        }
        if (hash & 1) {
            break;
        }
    }
    return NULL;
}

bool is_default_version(const struct dynamic_tables *tables, const ElfW(Sym) * symbol)
{
    return !tables->versions || !(tables->versions[symbol - tables->symbols] & HIDDEN_VERSION);
}
