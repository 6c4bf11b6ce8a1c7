#include "hooks/programs.h"

#include <elf.h>
#include <stdarg.h>

#include "base/hooks.h"
#include "core/events.h"

#define HEAD_BYTES PATH_MAX
#define DEFAULT_SEARCH "/bin:/usr/bin"
#define MUSL_LOADER "/ld-musl-"
#define GO_NOTE "\4\0\0\0Go\0" /* the type and name of Go's build id */

/* Only remedies and the lift delete anything. */
static bool is_of_interest(void)
{
    struct shared_state *page = acting_page();
    return page && (LOAD(page->remedies) || LOAD(page->shm.link_prefix[0]));
}

/* Up to the terminator, which has to come before any memory that cannot be read. */
static bool is_text_readable(const char *text)
{
    for (;;) {
        size_t rest = HEAD_BYTES - (uintptr_t)text % HEAD_BYTES;
        if (!is_readable(text, rest)) {
            return false;
        }
        if (memchr(text, '\0', rest)) {
            return true;
        }
        text += rest;
    }
}

static bool passes_guard_on(texts environment)
{
    bool has_library = false;
    bool has_page = false;
    for (; is_readable(environment, sizeof *environment) && is_text_readable(*environment); environment++) {
        const char *entry = *environment;
        has_library |= !strncmp(entry, "LD_PRELOAD=", strlen("LD_PRELOAD=")) && strstr(entry, "libelbowroom");
        has_page |= !strncmp(entry, "ELBOWROOM_PAGE=", strlen("ELBOWROOM_PAGE="));
    }
    return has_library && has_page;
}

static bool is_program(const char *path)
{
    struct stat status;
    return syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) == 0 && S_ISREG(status.st_mode) &&
           syscall(SYS_faccessat, AT_FDCWD, path, X_OK) == 0;
}

static bool asks_for_loader(const char *head, size_t length)
{
    Elf64_Ehdr file;
    Elf64_Phdr segment;
    memcpy(&file, head, sizeof file);
    size_t count = file.e_ident[EI_CLASS] == ELFCLASS64 && file.e_phoff < length ? file.e_phnum : 0;
    for (size_t i = 0; i < count && file.e_phoff + (i + 1) * sizeof segment <= length; i++) {
        memcpy(&segment, head + file.e_phoff + i * sizeof segment, sizeof segment);
        if (segment.p_type == PT_INTERP) {
            return true;
        }
    }
    return false;
}

/* Static, linked to musl, written in Go, or unreadable. A script counts as its interpreter. */
static bool bypasses_libc(const char *path, bool may_be_script)
{
    PATH_BUFFER(head);
    int fd = head ? sys_open(AT_FDCWD, path, O_RDONLY | O_NONBLOCK | O_CLOEXEC, 0) : -1;
    if (fd < 0) {
        return true;
    }
    long length = syscall(SYS_read, fd, head, HEAD_BYTES);
    sys_close(fd);
    if (may_be_script && length > 2 && !memcmp(head, "#!", 2)) {
        head[length < HEAD_BYTES ? length : HEAD_BYTES - 1] = '\0';
        char *interpreter = head + 2 + strspn(head + 2, " \t");
        interpreter[strcspn(interpreter, " \t\n")] = '\0';
        return bypasses_libc(interpreter, false);
    }
    if (length < (long)sizeof(Elf64_Ehdr) || memcmp(head, ELFMAG, SELFMAG)) {
        return false; /* it is left to the shell */
    }
    return !asks_for_loader(head, (size_t)length) || memmem(head, (size_t)length, GO_NOTE, sizeof GO_NOTE) ||
           memmem(head, (size_t)length, MUSL_LOADER, strlen(MUSL_LOADER));
}

void report_unseen(const char *program, long pid)
{
    int saved = errno;
    char number[24];
    append_number(number, (uint64_t)pid);
    post_event(EVENT_UNSEEN, 0, NULL, program, number);
    errno = saved;
}

SLOW_PATH bool before_start(const char *path, texts environment, long pid)
{
    int saved = errno;
    bool is_unseen =
        is_of_interest() && is_program(path) && (!passes_guard_on(environment) || bypasses_libc(path, true));
    if (is_unseen) {
        report_unseen(path, pid);
    }
    errno = saved;
    return is_unseen;
}

static bool find_program(const char *name, char *path)
{
    const char *search = getenv("PATH");
    for (const char *folder = search ? search : DEFAULT_SEARCH;; folder++) {
        size_t length = strcspn(folder, ":");
        if (length + strlen(name) + 2 <= PATH_MAX) {
            memcpy(path, folder, length);
            append_text(append_text(path + length, length ? "/" : ""), name);
            if (is_program(path)) {
                return true;
            }
        }
        folder += length;
        if (!*folder) {
            return false;
        }
    }
}

SLOW_PATH bool before_search(const char *name, texts environment, long pid)
{
    if (!is_of_interest() || !is_text_readable(name)) {
        return false;
    }
    if (strchr(name, '/')) {
        return before_start(name, environment, pid);
    }
    int saved = errno;
    PATH_BUFFER(path);
    bool is_found = path && find_program(name, path);
    errno = saved;
    return is_found && before_start(path, environment, pid);
}

HOOK(int, system, (const char *command))
{
    before_start("/bin/sh", environ, 0);
    return REAL(system)(command);
}

#define EXEC(name, parameters, prepare, environment, ...)                                                              \
    HOOK(int, name, parameters)                                                                                        \
    {                                                                                                                  \
        prepare(path, environment, syscall(SYS_getpid));                                                               \
        return REAL(name)(__VA_ARGS__);                                                                                \
    }

EXEC(execv, (const char *path, texts words), before_start, environ, path, words)
EXEC(execvp, (const char *path, texts words), before_search, environ, path, words)
EXEC(execve, (const char *path, texts words, texts given), before_start, given, path, words, given)
EXEC(execvpe, (const char *path, texts words, texts given), before_search, given, path, words, given)

HOOK(int, fexecve, (int fd, texts words, texts environment))
{
    char path[48];
    append_number(append_text(path, "/proc/self/fd/"), (unsigned)fd);
    before_start(path, environment, syscall(SYS_getpid));
    return REAL(fexecve)(fd, words, environment);
}

/* The list is gathered on the stack, as in libc, since this may be the child of a vfork. */
#define EXEC_LIST(name, ending)                                                                                        \
    HOOK(int, name, (const char *path, char *first, ...))                                                              \
    {                                                                                                                  \
        va_list rest;                                                                                                  \
        size_t count = 1;                                                                                              \
        va_start(rest, first);                                                                                         \
        while (va_arg(rest, char *)) {                                                                                 \
            count++;                                                                                                   \
        }                                                                                                              \
        va_end(rest);                                                                                                  \
        char **words = __builtin_alloca((count + 1) * sizeof *words);                                                  \
        words[0] = first;                                                                                              \
        va_start(rest, first);                                                                                         \
        for (size_t i = 1; i <= count; i++) {                                                                          \
            words[i] = va_arg(rest, char *);                                                                           \
        }                                                                                                              \
        int result = ending;                                                                                           \
        va_end(rest);                                                                                                  \
        return result;                                                                                                 \
    }

EXEC_LIST(execl, hook_execv(path, words))
EXEC_LIST(execlp, hook_execvp(path, words))
EXEC_LIST(execle, hook_execve(path, words, va_arg(rest, texts)))
