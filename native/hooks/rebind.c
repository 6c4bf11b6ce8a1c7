/* Gives a running process the hooks that LD_PRELOAD gives a new one.
 *
 * Imports that are already bound to glibc are pointed at the hooks. For all that are bound later, lazily or in
 * libraries not loaded yet, glibc's own symbol table is changed to name the hooks. That needs no hook on dlopen, which
 * would change whose RUNPATH a library is looked for in. */
#include <elf.h>

#include "base/hooks.h"
#include "base/patch.h"
#include "base/sys.h"

#define MOST_GLIBC_OBJECTS 3
#define HIDDEN_VERSION 0x8000

struct tables {
    ElfW(Sym) * symbols;
    const char *names;
    const uint32_t *hash;
    const ElfW(Half) * versions;
    const ElfW(Rela) * relocations[2];
    size_t relocation_bytes[2];
};

struct progress {
    struct dl_phdr_info glibc[MOST_GLIBC_OBJECTS]; /* before 2.34, three libraries share the hooked functions */
    int glibc_count;
    bool has_failed;
};

static void read_entry(const struct dl_phdr_info *object, const ElfW(Dyn) * entry, struct tables *tables)
{
    /* The loader has made these absolute, except where the dynamic section is read-only. */
    uintptr_t value = entry->d_un.d_ptr;
    void *address = (void *)(value < object->dlpi_addr ? value + object->dlpi_addr : value);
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

static bool read_tables(const struct dl_phdr_info *object, struct tables *tables)
{
    *tables = (struct tables){0};
    for (int i = 0; i < object->dlpi_phnum; i++) {
        if (object->dlpi_phdr[i].p_type == PT_DYNAMIC) {
            const ElfW(Dyn) *entry = (const void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
            for (; entry->d_tag != DT_NULL; entry++) {
                read_entry(object, entry, tables);
            }
        }
    }
    return tables->symbols && tables->names;
}

static bool is_glibc(const struct dl_phdr_info *object)
{
    size_t length;
    const char *name = base_name(object->dlpi_name, &length);
    return !strcmp(name, "libc.so.6") || !strcmp(name, "libpthread.so.0") || !strcmp(name, "librt.so.1");
}

static bool redefine(const struct dl_phdr_info *object, const struct tables *tables, const struct hook *hook)
{
    uint32_t digest = 5381;
    for (const char *letter = hook->name; *letter; letter++) {
        digest = digest * 33 + (unsigned char)*letter;
    }
    uint32_t bucket_count = tables->hash[0];
    uint32_t first_symbol = tables->hash[1];
    const uint32_t *buckets = tables->hash + 4 + tables->hash[2] * (sizeof(ElfW(Addr)) / sizeof(uint32_t));
    const uint32_t *chain = buckets + bucket_count;
    for (uint32_t i = buckets[digest % bucket_count]; i >= first_symbol; i++) {
        ElfW(Sym) *symbol = &tables->symbols[i];
        bool is_current = !tables->versions || !(tables->versions[i] & HIDDEN_VERSION) ||
                          object->dlpi_addr + symbol->st_value == (uintptr_t)hook->real;
        if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_shndx != SHN_UNDEF && is_current &&
            !strcmp(tables->names + symbol->st_name, hook->name) &&
            !patch_word_in(object, &symbol->st_value, (uintptr_t)hook->replacement - object->dlpi_addr)) {
            return false;
        }
        if (chain[i - first_symbol] & 1) {
            break;
        }
    }
    return true;
}

static int redefine_in_glibc(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size;
    struct progress *progress = context;
    struct tables tables;
    if (is_glibc(object) && progress->glibc_count < MOST_GLIBC_OBJECTS && read_tables(object, &tables) && tables.hash) {
        progress->glibc[progress->glibc_count++] = *object;
        for (const struct hook *hook = __start_elbowroom_hooks; hook < __stop_elbowroom_hooks; hook++) {
            progress->has_failed |= hook->real && !redefine(object, &tables, hook);
        }
    }
    return 0;
}

static bool points_into_glibc(const struct progress *progress, uintptr_t address)
{
    for (int i = 0; i < progress->glibc_count; i++) {
        if (object_contains(&progress->glibc[i], address)) {
            return true;
        }
    }
    return false;
}

/* An import that another preload library has taken is left to it, and that library's own import comes to us. */
static void rebind_import(struct progress *progress, const struct dl_phdr_info *object, const struct tables *tables,
                          const ElfW(Rela) * relocation)
{
    const ElfW(Sym) *symbol = &tables->symbols[ELF64_R_SYM(relocation->r_info)];
    uintptr_t *word = (uintptr_t *)(object->dlpi_addr + relocation->r_offset);
    const char *name = tables->names + symbol->st_name;
    bool is_wanted = !is_glibc(object) && symbol->st_shndx == SHN_UNDEF;
    if (!ELF64_R_SYM(relocation->r_info) || !is_wanted || relocation->r_addend || (uintptr_t)word % sizeof *word ||
        !points_into_glibc(progress, *word)) {
        return;
    }
    for (const struct hook *hook = __start_elbowroom_hooks; hook < __stop_elbowroom_hooks; hook++) {
        if (hook->real && !strcmp(name, hook->name)) {
            progress->has_failed |= !patch_word_in(object, word, (uintptr_t)hook->replacement);
        }
    }
}

static int rebind_imports(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size;
    struct tables tables;
    if (object_contains(object, (uintptr_t)rebind_imports) || !read_tables(object, &tables)) {
        return 0;
    }
    for (int table = 0; table < 2; table++) {
        size_t count = tables.relocations[table] ? tables.relocation_bytes[table] / sizeof(ElfW(Rela)) : 0;
        for (size_t i = 0; i < count; i++) {
            rebind_import(context, object, &tables, &tables.relocations[table][i]);
        }
    }
    return 0;
}

/* Returns NULL, or why it could not be done. There is no undoing it: after elbowroom_detach the hooks pass through. */
EXPORT const char *elbowroom_rebind(void)
{
    struct progress progress = {0};
    dl_iterate_phdr(redefine_in_glibc, &progress);
    if (progress.glibc_count == 0) {
        return "glibc's symbol table was not found";
    }
    dl_iterate_phdr(rebind_imports, &progress);
    return progress.has_failed ? "this system does not let a process change its own libraries" : NULL;
}
