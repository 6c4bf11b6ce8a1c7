/* Gives a running process the hooks that LD_PRELOAD gives a new one.
 *
 * Imports that are already bound to glibc are pointed at the hooks. For all that are bound later, lazily or in
 * libraries not loaded yet, glibc's own symbol table is changed to name the hooks. That needs no hook on dlopen, which
 * would change whose RUNPATH a library is looked for in. */
#include <elf.h>

#include "base/hooks.h"
#include "base/patch.h"
#include "base/symbols.h"
#include "base/sys.h"

#define MOST_GLIBC_OBJECTS 3

struct progress {
    struct dl_phdr_info glibc[MOST_GLIBC_OBJECTS]; /* before 2.34, three libraries share the hooked functions */
    int glibc_count;
    bool has_failed;
};

static bool is_glibc(const struct dl_phdr_info *object)
{
    size_t length;
    const char *name = base_name(object->dlpi_name, &length);
    return !strcmp(name, "libc.so.6") || !strcmp(name, "libpthread.so.0") || !strcmp(name, "librt.so.1");
}

static bool redefine(const struct dl_phdr_info *object, const struct dynamic_tables *tables, const struct hook *hook)
{
    ElfW(Sym) *symbol = NULL;
    while ((symbol = next_definition(tables, hook->name, symbol))) {
        bool is_real = is_default_version(tables, symbol) || tables->base + symbol->st_value == (uintptr_t)hook->real;
        if (is_real && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC &&
            !patch_word_in(object, &symbol->st_value, (uintptr_t)hook->replacement - tables->base)) {
            return false;
        }
    }
    return true;
}

static int redefine_in_glibc(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size;
    struct progress *progress = context;
    struct dynamic_tables tables;
    if (is_glibc(object) && progress->glibc_count < MOST_GLIBC_OBJECTS && read_dynamic_tables(object, &tables) &&
        tables.hash) {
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
static void rebind_import(struct progress *progress, const struct dl_phdr_info *object,
                          const struct dynamic_tables *tables, const ElfW(Rela) * relocation)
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
    struct dynamic_tables tables;
    if (object_contains(object, (uintptr_t)rebind_imports) || !read_dynamic_tables(object, &tables)) {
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
    resolve_all_hooks(); /* while glibc's table still names its own functions */
    dl_iterate_phdr(redefine_in_glibc, &progress);
    if (progress.glibc_count == 0) {
        return "glibc's symbol table was not found";
    }
    dl_iterate_phdr(rebind_imports, &progress);
    return progress.has_failed ? "this system does not let a process change its own libraries" : NULL;
}
