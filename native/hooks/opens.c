/* Calls that open or create a file. */
#include <dirent.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/hooks.h"
#include "core/descriptors.h"
#include "core/events.h"
#include "core/hold.h"
#include "core/pruned.h"
#include "core/rlimits.h"
#include "hooks/stand_ins.h"
#include "shm/lifted_links.h"
#include "shm/segments.h"

#define TMPFILE_FLAG 020000000
#define LEASE_TRIES 5000
#define MODE_LETTERS 7
#define TEMPLATE "XXXXXX"

struct opening {
    int (*attempt)(struct opening *opening); /* returns a descriptor, or -1 */
    function real;
    int folder;
    const char *path;
    int flags;
    mode_t mode;
    const char *stream_mode;
    FILE *stream;
};

static enum novelty novelty_of(const struct opening *opening)
{
    char first_letter;
    if (!(opening->flags & O_CREAT)) {
        return OLD_FILE;
    }
    if (opening->flags & O_EXCL) {
        return NEW_NAME;
    }
    if (sys_readlink(opening->folder, opening->path, &first_letter, 1) < 0) {
        return errno == ENOENT ? NEW_NAME : OLD_FILE;
    }
    return name_exists(opening->folder, opening->path) ? OLD_FILE : NEW_BEHIND_LINK;
}

/* A remedy leases the file that it copies. An open makes it let go, but one with O_NONBLOCK does not wait for that. */
static bool outwait_lease(const struct opening *opening, int *tries)
{
    struct shared_state *page = guard_page();
    if (errno != EWOULDBLOCK || !page || !LOAD(page->remedies) || !is_watched(opening->path) ||
        ++*tries > LEASE_TRIES) {
        return false;
    }
    sleep_ms(10);
    return true;
}

/* O_NOFOLLOW does not apply to a stand-in. With O_PATH it gives no error, but a descriptor of the link. */
static int attempt_disguised(struct opening *opening)
{
    int saved = errno;
    int fd = opening->attempt(opening);
    bool met_link = opening->flags & O_NOFOLLOW && (fd < 0 ? errno == ELOOP : opening->flags & O_PATH);
    if (!met_link || !is_stand_in(opening->folder, opening->path)) {
        return fd;
    }
    if (fd >= 0) {
        sys_close(fd);
    }
    errno = saved;
    return sys_open(opening->folder, opening->path, opening->flags & ~O_NOFOLLOW, opening->mode);
}

static int attempt_fopen(struct opening *opening);

/* A reader does not sit out a pause, since cp skips a file that is swapped between its stat and its open. Opening calls
 * the file's move off. Returns -1 if there is no pause, or the name leads elsewhere after it. */
static int open_before_swap(struct opening *opening)
{
    struct shared_state *page = guard_page();
    bool is_reader = !(opening->flags & (O_ACCMODE | O_CREAT | O_TRUNC | O_DIRECTORY | O_PATH));
    if (!page || !LOAD(page->pause.paused_until_ms) || !is_reader || opening->attempt == attempt_fopen) {
        return -1;
    }
    int fd = attempt_disguised(opening);
    wait_out_pause();
    struct stat opened, named;
    if (fd >= 0 && sys_stat(fd, "", &opened, AT_EMPTY_PATH) == 0 &&
        sys_stat(opening->folder, opening->path, &named, 0) == 0 && opened.st_dev == named.st_dev &&
        opened.st_ino == named.st_ino) {
        return fd;
    }
    if (fd >= 0) {
        sys_close(fd);
    }
    return -1;
}

static int guard_open(struct opening *opening)
{
    if (!guard_page()) {
        return attempt_disguised(opening);
    }
    int saved = errno;
    struct hold hold = HOLD_ON_NAME("open", opening->folder, opening->path);
    int fd;
    enum novelty novelty = OLD_FILE;
    int tries = 0;
    do {
        if ((fd = open_before_swap(opening)) >= 0) {
            break;
        }
        wait_out_pause();
        novelty = novelty_of(opening);
        fd = attempt_disguised(opening);
    } while (fd < 0 && (clear_stale_link(opening->folder, opening->path, opening->flags) ||
                        outwait_lease(opening, &tries) || hold_again(&hold, errno)));
    hold_end(&hold);
    if (fd >= 0) {
        report_open(fd, opening->folder, opening->path, opening->flags, novelty);
        errno = saved;
        return fd;
    }
    if (opening->stream_mode == NULL) {
        fd = open_of_pruned(fd, opening->folder, opening->path, opening->flags);
    }
    if (fd < 0 && errno == ENOENT && is_watched(opening->path)) {
        report_name(EVENT_MISSING, 0, opening->folder, opening->path, "");
    }
    return fd;
}

static int attempt_open(struct opening *opening)
{
    return ((int (*)(const char *, int, ...))opening->real)(opening->path, opening->flags, opening->mode);
}

static int attempt_openat(struct opening *opening)
{
    int (*real)(int, const char *, int, ...) = (__typeof__(real))opening->real;
    return real(opening->folder, opening->path, opening->flags, opening->mode);
}

static int attempt_checked_open(struct opening *opening)
{
    return ((int (*)(const char *, int))opening->real)(opening->path, opening->flags);
}

static int attempt_checked_openat(struct opening *opening)
{
    return ((int (*)(int, const char *, int))opening->real)(opening->folder, opening->path, opening->flags);
}

static int attempt_creat(struct opening *opening)
{
    return ((int (*)(const char *, mode_t))opening->real)(opening->path, opening->mode);
}

static int attempt_fopen(struct opening *opening)
{
    opening->stream = ((FILE * (*)(const char *, const char *)) opening->real)(opening->path, opening->stream_mode);
    return opening->stream ? opening->stream->_fileno : -1;
}

static int open_with(int (*attempt)(struct opening *), function real, int folder, const char *path, int flags,
                     mode_t mode)
{
    struct opening opening = {attempt, real, folder, path, flags, mode, NULL, NULL};
    return guard_open(&opening);
}

/* Reads no more of the mode than glibc does. */
static int flags_of_stream(const char *mode)
{
    if (mode[0] != 'r' && mode[0] != 'w' && mode[0] != 'a') {
        return O_RDONLY;
    }
    size_t length = 1;
    while (length < MODE_LETTERS && mode[length] && mode[length] != ',') {
        length++;
    }
    int access = memchr(mode, '+', length) ? O_RDWR : mode[0] == 'r' ? O_RDONLY : O_WRONLY;
    return access | (mode[0] == 'w' ? O_TRUNC : 0) | (mode[0] == 'r' ? 0 : O_CREAT) |
           (memchr(mode, 'x', length) ? O_EXCL : 0);
}

#define READ_MODE(flags)                                                                                               \
    mode_t mode = 0;                                                                                                   \
    if ((flags) & (O_CREAT | TMPFILE_FLAG)) {                                                                          \
        va_list rest;                                                                                                  \
        va_start(rest, flags);                                                                                         \
        mode = va_arg(rest, mode_t);                                                                                   \
        va_end(rest);                                                                                                  \
    }

/* freopen is only watched: when it fails it has closed the stream, so it cannot be tried again. */
#define OPENS(suffix)                                                                                                  \
    HOOK(int, open##suffix, (const char *path, int flags, ...))                                                        \
    {                                                                                                                  \
        READ_MODE(flags)                                                                                               \
        if (!IS_RESOLVED(open##suffix)) {                                                                              \
            return sys_open(AT_FDCWD, path, flags, mode);                                                              \
        }                                                                                                              \
        return open_with(attempt_open, (function)REAL(open##suffix), AT_FDCWD, path, flags, mode);                     \
    }                                                                                                                  \
    HOOK(int, openat##suffix, (int folder, const char *path, int flags, ...))                                          \
    {                                                                                                                  \
        READ_MODE(flags)                                                                                               \
        return open_with(attempt_openat, (function)REAL(openat##suffix), folder, path, flags, mode);                   \
    }                                                                                                                  \
    HOOK(int, __open##suffix##_2, (const char *path, int flags))                                                       \
    {                                                                                                                  \
        return open_with(attempt_checked_open, (function)REAL(__open##suffix##_2), AT_FDCWD, path, flags, 0);          \
    }                                                                                                                  \
    HOOK(int, __openat##suffix##_2, (int folder, const char *path, int flags))                                         \
    {                                                                                                                  \
        return open_with(attempt_checked_openat, (function)REAL(__openat##suffix##_2), folder, path, flags, 0);        \
    }                                                                                                                  \
    HOOK(int, creat##suffix, (const char *path, mode_t mode))                                                          \
    {                                                                                                                  \
        return open_with(attempt_creat, (function)REAL(creat##suffix), AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC,   \
                         mode);                                                                                        \
    }                                                                                                                  \
    HOOK(FILE *, fopen##suffix, (const char *path, const char *mode))                                                  \
    {                                                                                                                  \
        function real = (function)REAL(fopen##suffix);                                                                 \
        struct opening opening = {attempt_fopen, real, AT_FDCWD, path, flags_of_stream(mode), 0, mode, NULL};          \
        guard_open(&opening);                                                                                          \
        return opening.stream;                                                                                         \
    }                                                                                                                  \
    HOOK(FILE *, freopen##suffix, (const char *path, const char *mode, FILE *stream))                                  \
    {                                                                                                                  \
        wait_out_pause();                                                                                              \
        struct loan loan = lend_descriptors(1);                                                                        \
        FILE *result = REAL(freopen##suffix)(path, mode, stream);                                                      \
        end_descriptor_loan(loan);                                                                                     \
        if (result && path) {                                                                                          \
            report_open(result->_fileno, AT_FDCWD, path, flags_of_stream(mode), OLD_FILE);                             \
        }                                                                                                              \
        return result;                                                                                                 \
    }                                                                                                                  \
    HOOK(FILE *, tmpfile##suffix, (void))                                                                              \
    {                                                                                                                  \
        FILE *stream;                                                                                                  \
        int result;                                                                                                    \
        RETRY_ON_NAME(result, "tmpfile", AT_FDCWD, "/tmp/tmpfile", (stream = REAL(tmpfile##suffix)()) ? 0 : -1);       \
        return stream;                                                                                                 \
    }

OPENS()
OPENS(64)

/* A listing should not catch the temporary name of a remedy's link. */
HOOK(DIR *, opendir, (const char *path))
{
    wait_out_pause();
    DIR *listing;
    RETRY_PAST_FILE_LIMIT(!(listing = REAL(opendir)(path)));
    return listing;
}

/* A failed attempt leaves its random letters in the template. */
static char *fresh_template(char *template, int suffix_length, int *attempts)
{
    if ((*attempts)++) {
        memcpy(template + strlen(template) - (size_t)suffix_length - strlen(TEMPLATE), TEMPLATE, strlen(TEMPLATE));
    }
    return template;
}

#define TEMPORARY(name, parameters, suffix_length, ...)                                                                \
    HOOK(int, name, parameters)                                                                                        \
    {                                                                                                                  \
        int fd;                                                                                                        \
        int attempts = 0;                                                                                              \
        RETRY_ON_NAME(fd, "mkstemp", AT_FDCWD, path,                                                                   \
                      REAL(name)(fresh_template(path, suffix_length, &attempts), ##__VA_ARGS__));                      \
        if (fd >= 0) {                                                                                                 \
            note_temporary(fd, path);                                                                                  \
            report_open(fd, AT_FDCWD, path, O_RDWR, NEW_NAME);                                                         \
        }                                                                                                              \
        return fd;                                                                                                     \
    }

#define TEMPORARIES(suffix)                                                                                            \
    TEMPORARY(mkstemp##suffix, (char *path), 0)                                                                        \
    TEMPORARY(mkostemp##suffix, (char *path, int flags), 0, flags)                                                     \
    TEMPORARY(mkstemps##suffix, (char *path, int length), length, length)                                              \
    TEMPORARY(mkostemps##suffix, (char *path, int length, int flags), length, length, flags)

TEMPORARIES()
TEMPORARIES(64)

HOOK(char *, mkdtemp, (char *path))
{
    int result;
    int attempts = 0;
    RETRY_ON_NAME(result, "mkdir", AT_FDCWD, path, REAL(mkdtemp)(fresh_template(path, 0, &attempts)) ? 0 : -1);
    if (result == 0 && guard_page()) {
        watch_name(path);
        report_name(EVENT_MKDIR, 0, AT_FDCWD, path, "");
    }
    return result == 0 ? path : NULL;
}
