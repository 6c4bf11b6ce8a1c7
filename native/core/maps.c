#include "core/maps.h"

#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>

#define WALK_BYTES (MAPS_LINE_BYTES + 65536) /* a line, and a child's stack */

struct search {
    uintptr_t address;
    const struct file_stat *file;
    struct mapping found;
    bool has_read;
};

/* strtoul would do, but newer headers bind it to a symbol that older glibc lacks. */
uint64_t read_number(char **text, unsigned base)
{
    static const char digits[] = "0123456789abcdef";
    uint64_t value = 0;
    const char *digit;
    for (; **text && (digit = memchr(digits, **text, base)); ++*text) {
        value = value * base + (uint64_t)(digit - digits);
    }
    *text += **text != '\0';
    return value;
}

static void parse_line(char *line, struct mapping *mapping)
{
    mapping->start = read_number(&line, 16);
    mapping->end = read_number(&line, 16);
    bool has_letters = strnlen(line, strlen("rw-s")) == strlen("rw-s");
    const char *letters = has_letters ? line : "----";
    mapping->protection = (letters[0] == 'r' ? PROT_READ : 0) | (letters[1] == 'w' ? PROT_WRITE : 0) |
                          (letters[2] == 'x' ? PROT_EXEC : 0);
    mapping->is_shared = letters[3] == 's';
    mapping->writes_to_file = mapping->is_shared && mapping->protection & PROT_WRITE;
    line += strnlen(line, strlen("rw-s "));
    mapping->offset = (int64_t)read_number(&line, 16);
    unsigned major = (unsigned)read_number(&line, 16);
    unsigned minor = (unsigned)read_number(&line, 16);
    mapping->file.device = makedev(major, minor);
    mapping->file.inode = read_number(&line, 10);
    mapping->path = line + strspn(line, " ");
}

static bool matches(char *line, void *context)
{
    struct search *search = context;
    struct mapping *mapping = &search->found;
    search->has_read = true;
    parse_line(line, mapping);
    if (search->file) { /* by inode alone: btrfs and overlayfs show another device here than to stat */
        return mapping->file.inode == search->file->inode;
    }
    return search->address >= mapping->start && search->address < mapping->end;
}

bool find_mapping(uintptr_t address, char buffer[MAPS_LINE_BYTES], struct mapping *mapping)
{
    struct search search = {.address = address};
    bool found = find_line("/proc/self/maps", buffer, MAPS_LINE_BYTES, matches, &search);
    *mapping = search.found;
    return found;
}

struct walk {
    uintptr_t start; /* of what is still to be visited */
    uintptr_t end;
    void (*visit)(const struct mapping *piece, void *context);
    void *context;
    char *buffer;
    bool has_reached_end;
};

static bool visit_line(char *line, void *context)
{
    struct walk *walk = context;
    struct mapping piece;
    parse_line(line, &piece);
    bool is_last = piece.end >= walk->end;
    piece.is_cut = piece.start < walk->start || piece.end > walk->end;
    if (piece.start < walk->start) {
        piece.offset += (int64_t)(walk->start - piece.start);
        piece.start = walk->start;
    }
    piece.end = is_last ? walk->end : piece.end;
    if (piece.start < piece.end) {
        walk->start = piece.end;
        walk->visit(&piece, walk->context);
    }
    return is_last;
}

static int walk_mappings(void *context)
{
    struct walk *walk = context;
    /* The thread's own file, since the process's is empty once its main thread has ended. */
    walk->has_reached_end = find_line("/proc/thread-self/maps", walk->buffer, MAPS_LINE_BYTES, visit_line, walk);
    return 0;
}

static int walk_with_own_descriptors(void *context)
{
    sys_close(STDIN_FILENO);
    sys_close(STDOUT_FILENO);
    return walk_mappings(context);
}

/* For a process that has no descriptor left: a child shares its memory, and has copies of its descriptors to close. */
static void walk_in_child(struct walk *walk)
{
    uint64_t all = UINT64_MAX;
    uint64_t mask;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof mask);
    int child = clone(walk_with_own_descriptors, walk->buffer + WALK_BYTES, CLONE_VM | CLONE_VFORK, walk);
    if (child > 0) {
        syscall(SYS_wait4, child, NULL, __WALL, NULL);
    }
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
}

bool visit_mappings(uintptr_t start, uintptr_t end, void (*visit)(const struct mapping *piece, void *context),
                    void *context)
{
    struct walk walk = {start, end, visit, context, take_scratch(WALK_BYTES), false};
    if (!walk.buffer) {
        return false;
    }
    errno = 0;
    walk_mappings(&walk);
    if (!walk.has_reached_end && errno == EMFILE) {
        walk_in_child(&walk);
    }
    free_scratch(walk.buffer, WALK_BYTES);
    return walk.has_reached_end;
}

bool is_mapped_here(const struct file_stat *file)
{
    struct search search = {.file = file};
    char *buffer = take_scratch(MAPS_LINE_BYTES);
    if (!buffer) {
        return true;
    }
    bool found = find_line("/proc/self/maps", buffer, MAPS_LINE_BYTES, matches, &search);
    free_scratch(buffer, MAPS_LINE_BYTES);
    return found || !search.has_read;
}
