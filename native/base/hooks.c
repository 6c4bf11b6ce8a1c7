#include "base/hooks.h"

#include "base/patch.h"
#include "base/symbols.h"
#include "base/sys.h"

#define MOST_SEARCHED 8

_Static_assert(sizeof(long) == 8, "the hooks take the plain and the *64 functions to have the same types");

bool are_hooks_ready;

/* The objects after this library, up to glibc, in the loader's order. They came with the program, so they are never
 * unloaded. The count is 0 where dlsym has resolved all hooks instead. */
static struct dynamic_tables searched[MOST_SEARCHED];
static int searched_count;

/* Where glibc keeps a function only for old programs, such as __lxstat, it has to be asked for by version. */
static const char *const old_versions[] = {"GLIBC_2.2.5", "GLIBC_2.4", "GLIBC_2.17"};

static function find_old_version(const char *name)
{
    function found = NULL;
    for (size_t i = 0; !found && i < sizeof old_versions / sizeof *old_versions; i++) {
        found = (function)dlvsym(RTLD_NEXT, name, old_versions[i]);
    }
    return found;
}

/* Before glibc 2.36, dlsym finds the oldest version of a function, and these have changed since. */
static const char *const newer_versions[][2] = {
    {"realpath", "GLIBC_2.3"},     {"nftw", "GLIBC_2.3.3"},        {"nftw64", "GLIBC_2.3.3"},
    {"posix_spawn", "GLIBC_2.15"}, {"posix_spawnp", "GLIBC_2.15"},
};

static function prefer_newer_version(const char *name, function found)
{
    for (size_t i = 0; i < sizeof newer_versions / sizeof *newer_versions; i++) {
        if (!strcmp(name, newer_versions[i][0])) {
            function newer = (function)dlvsym(RTLD_NEXT, name, newer_versions[i][1]);
            bool is_oldest = found == (function)dlvsym(RTLD_NEXT, name, old_versions[0]);
            dlerror();
            return newer && is_oldest ? newer : found;
        }
    }
    return found;
}

/* Since 1.2.4 musl has no open64 and the like. Its loader gives older programs the plain function, unless it finds
 * ours. */
static function find_without_64(const char *name)
{
    char plain[32];
    const char *digits = strstr(name, "64");
    if (!digits || strlen(name) >= sizeof plain) {
        return NULL;
    }
    append_text(plain, name);
    append_text(plain + (digits - name), digits + strlen("64"));
    return (function)dlsym(RTLD_NEXT, plain);
}

/* Before glibc 2.34, shm_open and shm_unlink are in librt, which the job may load only later, and out of our sight. */
static function find_in_librt(const char *name)
{
    void *librt = strncmp(name, "shm_", strlen("shm_")) ? NULL : dlopen("librt.so.1", RTLD_LAZY);
    return librt ? (function)dlsym(librt, name) : NULL;
}

static function ask_loader(const char *name)
{
    int saved = errno;
    function found = (function)dlsym(RTLD_NEXT, name);
    if (!found) {
        found = has_glibc() ? find_old_version(name) : find_without_64(name);
        found = found ? found : find_in_librt(name);
        dlerror();
    } else if (has_glibc()) {
        found = prefer_newer_version(name, found);
    }
    errno = saved;
    return found;
}

/* Finds what `ask_loader` would: the first default version, or else one that glibc keeps for old programs. */
static function search_tables(const char *name)
{
    function old_version = NULL;
    for (const struct dynamic_tables *tables = searched; tables < searched + searched_count; tables++) {
        const ElfW(Sym) *symbol = NULL;
        while ((symbol = next_definition(tables, name, symbol))) {
            function found = (function)(tables->base + symbol->st_value);
            if (ELF64_ST_TYPE(symbol->st_info) == STT_GNU_IFUNC) {
                return ask_loader(name); /* only the loader knows how to call its resolver */
            }
            if (is_default_version(tables, symbol)) {
                return found;
            }
            old_version = found;
        }
    }
    return old_version;
}

function find_next(const char *name)
{
    return searched_count ? search_tables(name) : ask_loader(name);
}

function resolve_hook(struct hook *hook)
{
    if (searched_count || !are_hooks_ready) {
        hook->real = find_next(hook->name);
    }
    return hook->real;
}

#ifndef __SANITIZE_ADDRESS__
/* A program built with -fsanitize=address refuses to start when any library is loaded ahead of the sanitizer's. */
EXPORT const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
#endif

void resolve_all_hooks(void)
{
    for (struct hook *hook = __start_elbowroom_hooks; hook < __stop_elbowroom_hooks; hook++) {
        if (!hook->real) {
            resolve_hook(hook);
        }
    }
}

/* Fills `searched`. `context` is the number of objects so far, or -1 before this library. */
static int note_object(struct dl_phdr_info *object, size_t size, void *context)
{
    (void)size;
    int *count = context;
    if (*count < 0) {
        *count = object_contains(object, (uintptr_t)note_object) ? 0 : -1;
        return 0;
    }
    struct dynamic_tables *tables = &searched[*count];
    if (*count == MOST_SEARCHED || !read_dynamic_tables(object, tables) || !tables->hash) {
        return 1;
    }
    ++*count;
    size_t length;
    if (strcmp(base_name(object->dlpi_name, &length), "libc.so.6") != 0) {
        return 0;
    }
    /* Before glibc 2.34, some of the hooked functions are in libraries that may come later. */
    if (next_definition(tables, "sem_open", NULL)) {
        STORE(searched_count, *count);
    }
    return 1;
}

/* A hook may first be called from a signal handler, where dlsym is not safe. To ask it for all of them now adds a
 * tenth to the life of a short program, so where the symbol tables can be searched instead, that waits for each hook's
 * first call. */
void prepare_hooks(void)
{
    int count = -1;
    dl_iterate_phdr(note_object, &count);
    if (!searched_count) {
        resolve_all_hooks();
    }
    STORE(are_hooks_ready, true);
}
