#include "hooks/mappings.h"

#include "core/descriptors.h"
#include "core/hold.h"
#include "core/maps.h"
#include "core/move.h"

#define KEEP_SIZE 1
#define LARGEST_FOLIO_BYTES (2 << 20) /* the kernel may want blocks for this much around a page */
#define REPEATS 4
#define POPULATE_WRITE 23 /* madvise, since Linux 5.14 */

/* Any other fault must not get the file opened for writing: to an object store that can begin a new upload. */
static bool may_need_blocks(const struct mapping *mapping)
{
    struct statfs status; /* on tmpfs, even reading a hole takes a page */
    return mapping->writes_to_file || (statfs(mapping->path, &status) == 0 && status.f_type == TMPFS_MAGIC);
}

/* Prefers a descriptor that the job has: closing one of our own would drop the job's POSIX locks on the file. */
static int descriptor_for(const struct mapping *mapping, bool *is_ours)
{
    struct file_stat named;
    bool has_name = stat_of_name(AT_FDCWD, mapping->path, &named) && named.inode == mapping->file.inode;
    struct descriptor_set open;
    find_descriptors(has_name ? &named : &mapping->file, &open, INT_MAX);
    for (int i = 0; i < open.count; i++) {
        if ((sys_fcntl(open.fds[i], F_GETFL, 0) & O_ACCMODE) != O_RDONLY) {
            return open.fds[i];
        }
    }
    *is_ours = has_name && S_ISREG(named.mode) && may_need_blocks(mapping);
    return *is_ours ? sys_open(AT_FDCWD, mapping->path, O_WRONLY | O_CLOEXEC, 0) : -1;
}

/* Takes the blocks that the fault could not get, which also yields the errno that SIGBUS leaves out. */
static int take_blocks(int fd, int64_t offset, int64_t bytes)
{
    int64_t ticket;
    while (!begin_write(&ticket)) {
    }
    int error = syscall(SYS_fallocate, fd, KEEP_SIZE, offset, bytes) == 0 ? 0 : errno;
    end_write(ticket);
    return error != EOPNOTSUPP ? error : free_bytes_of_fd(fd) < bytes + 65536 ? ENOSPC : 0;
}

/* On a copy-on-write disk a page needs new blocks although it has some, which fallocate does not see. So the fault
 * itself is tried. An older kernel cannot do that, and there only the fault's coming back tells. */
static int take_copied_blocks(int fd, uintptr_t page, bool has_come_back)
{
    if (free_bytes_of_fd(fd) > LARGEST_FOLIO_BYTES) {
        return 0;
    }
    int64_t ticket;
    while (!begin_write(&ticket)) {
    }
    int error = syscall(SYS_madvise, page, getpagesize(), POPULATE_WRITE) == 0 ? 0 : errno;
    end_write(ticket);
    return error == EFAULT || (error == EINVAL && has_come_back) ? ENOSPC : 0;
}

/* A fault that comes straight back although its blocks were there has another cause, such as a bad sector. */
static int count_repeats(uintptr_t page, bool has_waited)
{
    static uintptr_t last_page;
    static int last_thread;
    static int repeats;
    bool is_repeat = !has_waited && LOAD(last_page) == page && LOAD(last_thread) == thread_id();
    STORE(last_page, page);
    STORE(last_thread, thread_id());
    STORE(repeats, is_repeat ? LOAD(repeats) + 1 : 0);
    return LOAD(repeats);
}

static bool wait_for_blocks(int fd, int64_t offset, uintptr_t page, bool is_store)
{
    struct file_stat file_stat;
    if (!fresh_stat_of_fd(fd, &file_stat) || offset >= file_stat.size) {
        return false; /* past the end of the file: fatal, as ever */
    }
    int repeats = count_repeats(page, false);
    if (repeats >= REPEATS || (!acting_page() && free_bytes_of_fd(fd) > LARGEST_FOLIO_BYTES)) {
        return false;
    }
    int64_t span = repeats ? LARGEST_FOLIO_BYTES : getpagesize();
    int64_t start = offset - offset % span;
    struct hold hold = HOLD_ON_FD("mapped write", fd);
    hold.need_bytes = start + span > file_stat.size ? file_stat.size - start : span;
    hold.is_mapped = true;
    hold.is_own_error = true;
    int error;
    while (((error = take_blocks(fd, start, hold.need_bytes)) ||
            (is_store && (error = take_copied_blocks(fd, page, repeats > 0)))) &&
           hold_again(&hold, error)) {
        count_repeats(page, true);
    }
    hold_end(&hold);
    return error == 0 && acting_page();
}

bool rescue_mapped_page(void *address)
{
    struct mapping mapping;
    char *buffer = guard_page() ? take_scratch(MAPS_LINE_BYTES) : NULL;
    if (!buffer) {
        return false;
    }
    bool rescued = false;
    if (find_mapping((uintptr_t)address, buffer, &mapping) && mapping.path[0] == '/') {
        bool is_ours = false;
        int fd = descriptor_for(&mapping, &is_ours);
        uintptr_t page = (uintptr_t)address - (uintptr_t)address % (uintptr_t)getpagesize();
        int64_t offset = mapping.offset + (int64_t)(page - mapping.start);
        rescued = fd >= 0 && wait_for_blocks(fd, offset, page, mapping.writes_to_file);
        if (fd >= 0 && is_ours) {
            sys_close(fd);
        }
    }
    free_scratch(buffer, MAPS_LINE_BYTES);
    return rescued;
}
