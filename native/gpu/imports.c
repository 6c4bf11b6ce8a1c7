#include "gpu/imports.h"

#include <dlfcn.h>
#include <string.h>

#include "base/patch.h"

static int take_if_named(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size;
    struct dl_phdr_info *wanted = context;
    const char *slash = strrchr(object->dlpi_name, '/');
    if (!slash || strcmp(slash + 1, wanted->dlpi_name)) {
        return 0;
    }
    wanted->dlpi_name = object->dlpi_name;
    wanted->dlpi_addr = object->dlpi_addr;
    wanted->dlpi_phdr = object->dlpi_phdr;
    wanted->dlpi_phnum = object->dlpi_phnum;
    return 1;
}

bool find_library(const char *name, struct dl_phdr_info *library)
{
    *library = (struct dl_phdr_info){.dlpi_name = name};
    return dl_iterate_phdr(take_if_named, library);
}

static uintptr_t dynamic_value(const struct dl_phdr_info *library, ElfW(Sxword) tag)
{
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Dyn) *entry = (const void *)(library->dlpi_addr + library->dlpi_phdr[i].p_vaddr);
        for (; library->dlpi_phdr[i].p_type == PT_DYNAMIC && entry->d_tag != DT_NULL; entry++) {
            if (entry->d_tag == tag) {
                return entry->d_un.d_val;
            }
        }
    }
    return 0;
}

/* The loader has made a table's address absolute, except where the dynamic section is read-only. */
static const void *dynamic_table(const struct dl_phdr_info *library, ElfW(Sxword) tag)
{
    uintptr_t value = dynamic_value(library, tag);
    return (const void *)(value < library->dlpi_addr ? value + library->dlpi_addr : value);
}

static uintptr_t *find_import(const struct dl_phdr_info *library, const char *name, int table_tag, int size_tag)
{
    const ElfW(Sym) *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    const ElfW(Rela) *relocations = dynamic_table(library, table_tag);
    size_t count = dynamic_value(library, size_tag) / sizeof *relocations;
    for (size_t i = 0; i < count; i++) {
        if (!strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, name)) {
            return (uintptr_t *)(library->dlpi_addr + relocations[i].r_offset);
        }
    }
    return NULL;
}

bool redirect_import(const struct dl_phdr_info *library, const char *name, void *hook, void *real)
{
    uintptr_t *word = find_import(library, name, DT_JMPREL, DT_PLTRELSZ);
    if (!word) {
        word = find_import(library, name, DT_RELA, DT_RELASZ);
    }
    void *handle = dlopen(library->dlpi_name, RTLD_LAZY | RTLD_NOLOAD);
    void *function = handle ? dlsym(handle, name) : NULL;
    if (!word || !function) {
        return false;
    }
    bool is_unbound = object_contains(library, *word);
    if (!is_unbound && *word != (uintptr_t)function) {
        return false;
    }
    memcpy(real, &function, sizeof function);
    return patch_word_in(library, word, (uintptr_t)hook);
}

void redirect_pointers(const struct dl_phdr_info *library, void *function, void *hook)
{
    for (int i = 0; function && i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W)) {
            continue;
        }
        uintptr_t start = library->dlpi_addr + segment->p_vaddr;
        uintptr_t *word = (uintptr_t *)((start + sizeof *word - 1) / sizeof *word * sizeof *word);
        for (; (uintptr_t)(word + 1) <= start + segment->p_memsz; word++) {
            if (*word == (uintptr_t)function) {
                patch_word_in(library, word, (uintptr_t)hook);
            }
        }
    }
}
