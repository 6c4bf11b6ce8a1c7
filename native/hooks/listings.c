/* Lists a stand-in as a file: in directory entries, and in glibc's own walkers, whose inner calls cannot be hooked.
 * glob and ftw need nothing, since they follow every link. */
#include <dirent.h>
#include <fts.h>
#include <ftw.h>
#include <pthread.h>

#include "base/hooks.h"
#include "core/rlimits.h"
#include "hooks/stand_ins.h"

static void disguise_entry(int folder, const char *path, struct dirent *entry)
{
    struct stat file;
    enum link_kind kind = look_through(folder, path, &file);
    if (kind == STAND_IN) {
        entry->d_type = DT_REG;
        entry->d_ino = file.st_ino;
    } else if (kind == NO_LINK) {
        entry->d_type = DT_UNKNOWN; /* it has changed since the kernel listed it */
    }
}

static struct dirent *listed(DIR *folder, struct dirent *entry)
{
    if (entry && entry->d_type == DT_LNK) {
        disguise_entry(dirfd(folder), entry->d_name, entry);
    }
    return entry;
}

HOOK(ssize_t, getdents64, (int folder, char *entries, size_t size))
{
    ssize_t filled = IS_RESOLVED(getdents64) ? REAL(getdents64)(folder, entries, size)
                                             : syscall(SYS_getdents64, folder, entries, size);
    for (ssize_t at = 0; at < filled;) {
        struct dirent *entry = (struct dirent *)(void *)(entries + at);
        if (entry->d_type == DT_LNK) {
            disguise_entry(folder, entry->d_name, entry);
        }
        at += entry->d_reclen;
    }
    return filled;
}

/* `path` has PATH_MAX bytes, or is NULL. */
static bool join(const char *folder, const char *name, char *path)
{
    if (!path || strlen(folder) + strlen(name) + 2 > PATH_MAX) {
        return false;
    }
    append_text(append_text(append_text(path, folder), "/"), name);
    return true;
}

typedef int (*entry_filter)(const struct dirent *);
typedef int (*entry_order)(const struct dirent **, const struct dirent **);
typedef int (*visitor)(const char *, const struct stat *, int, struct FTW *);

/* Callbacks have no argument for a context, so it lies with the thread. Not in a __thread variable, which needs either
 * glibc's loader or static room that a process full of libraries has used up. */
struct walk {
    struct walk *outer;
    int folder;
    const char *path;
    entry_filter filter;
    visitor visit;
    int flags;
};

static pthread_key_t walk_key;
static bool has_walk_key;

static void make_walk_key(void)
{
    has_walk_key = pthread_key_create(&walk_key, NULL) == 0;
}

static bool begin_walk(struct walk *walk)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!is_disguising() || pthread_once(&once, make_walk_key) != 0 || !has_walk_key) {
        return false;
    }
    walk->outer = pthread_getspecific(walk_key);
    return pthread_setspecific(walk_key, walk) == 0;
}

/* Also after each callback, which may have begun a walk of its own and jumped out of it. */
static int go_on_with(struct walk *walk, int result)
{
    pthread_setspecific(walk_key, walk);
    return result;
}

/* scandir copies an entry only after its filter has seen it. */
static int filter_disguised(const struct dirent *entry)
{
    struct walk *walk = pthread_getspecific(walk_key);
    if (entry->d_type == DT_LNK) {
        PATH_BUFFER(path);
        if (join(walk->path, entry->d_name, path)) {
            disguise_entry(walk->folder, path, (struct dirent *)entry);
        }
    }
    return walk->filter ? go_on_with(walk, walk->filter(entry)) : 1;
}

static int visit_disguised(const char *path, const struct stat *status, int type, struct FTW *place)
{
    struct walk *walk = pthread_getspecific(walk_key);
    struct stat file;
    const char *name = walk->flags & FTW_CHDIR ? path + place->base : path;
    bool is_file = type == FTW_SL && look_through(AT_FDCWD, name, &file) == STAND_IN;
    return go_on_with(walk, walk->visit(path, is_file ? &file : status, is_file ? FTW_F : type, place));
}

static void disguise_node(const FTS *tree, FTSENT *node, const char *path)
{
    struct stat file;
    if (look_through(AT_FDCWD, path, &file) == STAND_IN) {
        node->fts_info = FTS_F;
        if (!(tree->fts_options & FTS_NOSTAT)) {
            *node->fts_statp = file;
        }
    }
}

/* Without glibc, fts comes from a library that has a layout of its own, and calls the hooked lstat. */
static bool is_link_node(const FTSENT *node)
{
    return node && has_glibc() && node->fts_info == FTS_SL;
}

static FTSENT *node_read(const FTS *tree, FTSENT *node)
{
    if (is_link_node(node)) {
        disguise_node(tree, node, node->fts_accpath);
    }
    return node;
}

static FTSENT *children_read(const FTS *tree, FTSENT *first)
{
    PATH_BUFFER(path);
    for (FTSENT *node = has_glibc() ? first : NULL; node; node = node->fts_link) {
        if (is_link_node(node) && node->fts_level == FTS_ROOTLEVEL) {
            disguise_node(tree, node, node->fts_accpath);
        } else if (is_link_node(node) && join(tree->fts_cur->fts_accpath, node->fts_name, path)) {
            disguise_node(tree, node, path);
        }
    }
    return first;
}

#define SCAN(name, parameters, at, ...)                                                                                \
    HOOK(int, name, parameters)                                                                                        \
    {                                                                                                                  \
        struct walk walk = {.folder = at, .path = path, .filter = filter};                                             \
        bool is_begun = begin_walk(&walk);                                                                             \
        entry_filter used = is_begun ? filter_disguised : filter;                                                      \
        int count;                                                                                                     \
        RETRY_PAST_FILE_LIMIT((count = REAL(name)(__VA_ARGS__, entries, used, order)) < 0);                            \
        return is_begun ? go_on_with(walk.outer, count) : count;                                                       \
    }

#define LISTINGS(suffix)                                                                                               \
    HOOK(struct dirent *, readdir##suffix, (DIR * folder))                                                             \
    {                                                                                                                  \
        return listed(folder, REAL(readdir##suffix)(folder));                                                          \
    }                                                                                                                  \
    HOOK(int, readdir##suffix##_r, (DIR * folder, struct dirent * entry, struct dirent * *next))                       \
    {                                                                                                                  \
        int error = REAL(readdir##suffix##_r)(folder, entry, next);                                                    \
        listed(folder, error ? NULL : *next);                                                                          \
        return error;                                                                                                  \
    }                                                                                                                  \
    SCAN(scandir##suffix, (const char *path, struct dirent ***entries, entry_filter filter, entry_order order),        \
         AT_FDCWD, path)                                                                                               \
    SCAN(scandirat##suffix,                                                                                            \
         (int folder, const char *path, struct dirent ***entries, entry_filter filter, entry_order order), folder,     \
         folder, path)                                                                                                 \
    HOOK(int, nftw##suffix, (const char *path, visitor visit, int descriptors, int flags))                             \
    {                                                                                                                  \
        struct walk walk = {.visit = visit, .flags = flags};                                                           \
        if (!begin_walk(&walk)) {                                                                                      \
            return REAL(nftw##suffix)(path, visit, descriptors, flags);                                                \
        }                                                                                                              \
        return go_on_with(walk.outer, REAL(nftw##suffix)(path, visit_disguised, descriptors, flags));                  \
    }                                                                                                                  \
    HOOK(FTSENT *, fts##suffix##_read, (FTS * tree))                                                                   \
    {                                                                                                                  \
        return node_read(tree, REAL(fts##suffix##_read)(tree));                                                        \
    }                                                                                                                  \
    HOOK(FTSENT *, fts##suffix##_children, (FTS * tree, int options))                                                  \
    {                                                                                                                  \
        return children_read(tree, REAL(fts##suffix##_children)(tree, options));                                       \
    }

LISTINGS()
LISTINGS(64)
