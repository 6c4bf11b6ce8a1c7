#include "base/patch.h"

#include <sys/mman.h>

#include "base/sys.h"

static const ElfW(Phdr) * segment_with(const struct dl_phdr_info *object, ElfW(Word) type, uintptr_t address)
{
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == type && address - (object->dlpi_addr + segment->p_vaddr) < segment->p_memsz) {
            return segment;
        }
    }
    return NULL;
}

bool object_contains(const struct dl_phdr_info *object, uintptr_t address)
{
    return segment_with(object, PT_LOAD, address) != NULL;
}

struct patch {
    uintptr_t *const *words; /* all in one page */
    size_t count;
    uintptr_t value;
};

static uintptr_t page_of(const uintptr_t *word)
{
    return (uintptr_t)word & ~((uintptr_t)getpagesize() - 1);
}

static bool apply(const struct dl_phdr_info *object, const struct patch *patch)
{
    uintptr_t first = (uintptr_t)patch->words[0];
    const ElfW(Phdr) *load = segment_with(object, PT_LOAD, first);
    const ElfW(Phdr) *relro = segment_with(object, PT_GNU_RELRO, first);
    if (!load || first % sizeof first) {
        return false;
    }
    uintptr_t page = page_of(patch->words[0]);
    size_t page_bytes = (size_t)getpagesize();
    /* The loader protects only whole pages, so the last part of RELRO may have stayed writable. */
    bool is_in_relro = relro && page + page_bytes <= object->dlpi_addr + relro->p_vaddr + relro->p_memsz;
    bool is_protected = is_in_relro || !(load->p_flags & PF_W);
    int protection = PROT_READ | (load->p_flags & PF_X ? PROT_EXEC : 0);
    if (is_protected && mprotect((void *)page, page_bytes, protection | PROT_WRITE) != 0) {
        return false;
    }
    for (size_t i = 0; i < patch->count; i++) {
        STORE(*patch->words[i], patch->value);
    }
    if (is_protected) {
        mprotect((void *)page, page_bytes, protection);
    }
    return true;
}

bool patch_word_in(const struct dl_phdr_info *object, uintptr_t *word, uintptr_t value)
{
    return apply(object, &(struct patch){&word, 1, value});
}

static int apply_if_inside(struct dl_phdr_info *object, size_t size, void *patch)
{
    (void)size;
    return apply(object, patch);
}

void patch_words(uintptr_t *const *words, size_t count, uintptr_t value)
{
    for (size_t done = 0; done < count;) {
        struct patch patch = {words + done, 1, value};
        while (done + patch.count < count && page_of(patch.words[patch.count]) == page_of(patch.words[0])) {
            patch.count++;
        }
        dl_iterate_phdr(apply_if_inside, &patch);
        done += patch.count;
    }
}
