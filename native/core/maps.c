#include "core/maps.h"

#include <sys/mman.h>
#include <sys/sysmacros.h>

struct search {
    uintptr_t address;
    const struct facts *file;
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

bool visit_mappings(uintptr_t start, uintptr_t end, void (*visit)(const struct mapping *piece, void *context),
                    void *context)
{
    struct walk walk = {start, end, visit, context};
    char *buffer = take_scratch(MAPS_LINE_BYTES);
    if (!buffer) {
        return false;
    }
    /* The thread's own file, since the process's is empty once its main thread has ended. */
    bool has_reached_end = find_line("/proc/thread-self/maps", buffer, MAPS_LINE_BYTES, visit_line, &walk);
    free_scratch(buffer, MAPS_LINE_BYTES);
    return has_reached_end;
}

bool is_mapped_here(const struct facts *file)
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
