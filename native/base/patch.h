/* Changes a word in a loaded object, read-only or not. */
#ifndef ELBOWROOM_PATCH_H
#define ELBOWROOM_PATCH_H

#include <link.h>
#include <stdbool.h>
#include <stdint.h>

bool object_contains(const struct dl_phdr_info *object, uintptr_t address);
bool patch_word_in(const struct dl_phdr_info *object, uintptr_t *word, uintptr_t value);

/* Wherever they are. Neighbours in one page share the change of its protection, which is what takes time. */
void patch_words(uintptr_t *const *words, size_t count, uintptr_t value);

#endif
