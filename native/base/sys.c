#include "base/sys.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>
#include <time.h>

#define STATX_WANTED 0xfff
#define STATX_HAS_BIRTH 0x800
#define STATX_ASK_SERVER 0x2000
#define STATX_USE_CACHE 0x4000
#define SPARE_PATHS 16
#define SPARE_DESCRIPTORS 32
#define SMALLEST_PAGE_BYTES 4096UL
#define KERNEL_SIGSET_BYTES 8UL

static char spare_paths[SPARE_PATHS][PATH_MAX];
static bool is_path_taken[SPARE_PATHS];

static int64_t to_ns(int64_t seconds, int64_t nanoseconds)
{
    return (int64_t)((uint64_t)seconds * 1000000000U + (uint64_t)nanoseconds);
}

static bool stat_without_statx(int folder, const char *path, int flags, struct file_stat *file_stat)
{
    struct stat status;
    if (syscall(SYS_newfstatat, folder, path, &status, flags & (AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW)) != 0) {
        return false;
    }
    *file_stat = (struct file_stat){
        .device = status.st_dev,
        .inode = status.st_ino,
        .size = status.st_size,
        .allocated = status.st_blocks * 512,
        .changed_ns = to_ns(status.st_ctim.tv_sec, status.st_ctim.tv_nsec),
        .modified_ns = to_ns(status.st_mtim.tv_sec, status.st_mtim.tv_nsec),
        .mode = status.st_mode,
        .links = (uint32_t)status.st_nlink,
    };
    return true;
}

static bool stat_at(int folder, const char *path, int flags, struct file_stat *file_stat)
{
    struct kernel_statx status;
    if (syscall(SYS_statx, folder, path, flags, STATX_WANTED, &status) != 0) {
        /* Older Docker answers EPERM for calls that it does not know. */
        return (errno == ENOSYS || errno == EPERM) && stat_without_statx(folder, path, flags, file_stat);
    }
    *file_stat = (struct file_stat){
        .device = makedev(status.dev_major, status.dev_minor),
        .inode = status.inode,
        .size = (int64_t)status.size,
        .allocated = (int64_t)status.blocks * 512,
        .born_ns = status.mask & STATX_HAS_BIRTH ? to_ns(status.born.seconds, status.born.nanoseconds) : 0,
        .changed_ns = to_ns(status.changed.seconds, status.changed.nanoseconds),
        .modified_ns = to_ns(status.modified.seconds, status.modified.nanoseconds),
        .mode = status.mode,
        .links = status.links,
    };
    return true;
}

bool stat_of_fd(int fd, struct file_stat *file_stat)
{
    return fd >= 0 && stat_at(fd, "", AT_EMPTY_PATH | STATX_USE_CACHE, file_stat);
}

bool fresh_stat_of_fd(int fd, struct file_stat *file_stat)
{
    return fd >= 0 && stat_at(fd, "", AT_EMPTY_PATH | STATX_ASK_SERVER, file_stat);
}

bool stat_of_name(int folder, const char *path, struct file_stat *file_stat)
{
    return stat_at(folder, path, AT_SYMLINK_NOFOLLOW | STATX_USE_CACHE, file_stat);
}

bool is_same_file(const struct file_stat *one, const struct file_stat *other)
{
    return one->device == other->device && one->inode == other->inode;
}

/* sigprocmask copies its argument in before it finds that the command is none, and no sandbox forbids it. */
static bool is_page_readable(uintptr_t page)
{
    return page && (syscall(SYS_rt_sigprocmask, -1L, page, NULL, KERNEL_SIGSET_BYTES) == 0 || errno != EFAULT);
}

int sys_make_descriptor(long number, long first, long second, long third, long fourth)
{
    int fd = (int)syscall(number, first, second, third, fourth);
    struct rlimit own;
    if (fd >= 0 || errno != EMFILE || getrlimit(RLIMIT_NOFILE, &own) != 0 || own.rlim_cur >= own.rlim_max) {
        return fd;
    }
    struct rlimit wider = own;
    wider.rlim_cur = own.rlim_max - own.rlim_cur > SPARE_DESCRIPTORS ? own.rlim_cur + SPARE_DESCRIPTORS : own.rlim_max;
    syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, &wider, NULL);
    fd = (int)syscall(number, first, second, third, fourth);
    struct rlimit now;
    if (getrlimit(RLIMIT_NOFILE, &now) == 0 && now.rlim_cur == wider.rlim_cur) {
        syscall(SYS_prlimit64, 0, RLIMIT_NOFILE, &own, NULL);
    }
    return fd;
}

bool is_readable(const void *start, size_t bytes)
{
    int saved = errno;
    uintptr_t end;
    bool readable = !__builtin_add_overflow((uintptr_t)start, bytes, &end);
    uintptr_t page = (uintptr_t)start & ~(SMALLEST_PAGE_BYTES - 1);
    for (; readable && page < end; page += SMALLEST_PAGE_BYTES) {
        readable = is_page_readable(page);
    }
    errno = saved;
    return readable;
}

int64_t free_bytes_of_fd(int fd)
{
    struct statfs status;
    int64_t bytes;
    if (fstatfs(fd, &status) != 0 || status.f_blocks == 0 ||
        __builtin_mul_overflow(status.f_bavail, status.f_frsize ? status.f_frsize : status.f_bsize, &bytes)) {
        return INT64_MAX;
    }
    return bytes;
}

/* Raw, so that libfaketime and its kin cannot set this clock apart from the supervisor's. */
int64_t now_ms(void)
{
    struct timespec now = {0, 0};
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void sleep_ms(int duration_ms)
{
    struct timespec duration = {duration_ms / 1000, duration_ms % 1000 * 1000000L};
    syscall(SYS_nanosleep, &duration, NULL);
}

char *append_text(char *end, const char *text)
{
    size_t length = strlen(text);
    memcpy(end, text, length + 1);
    return end + length;
}

char *append_number(char *end, uint64_t number)
{
    if (number >= 10) {
        end = append_number(end, number / 10);
    }
    end[0] = (char)('0' + number % 10);
    end[1] = '\0';
    return end + 1;
}

int number_in(const char *text)
{
    int number = *text >= '0' && *text <= '9' ? 0 : -1;
    for (; number >= 0 && *text; text++) {
        number = number * 10 + (*text - '0');
    }
    return number;
}

uint32_t hash_text(const char *text, size_t length)
{
    uint32_t digest = 2166136261U; /* FNV-1a */
    for (size_t i = 0; i < length; i++) {
        digest = (digest ^ (unsigned char)text[i]) * 16777619U;
    }
    return digest;
}

const char *base_name(const char *path, size_t *length)
{
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/') {
        end--;
    }
    size_t start = end;
    while (start > 0 && path[start - 1] != '/') {
        start--;
    }
    *length = end - start;
    return path + start;
}

void proc_path_of_fd(int fd, char path[FD_PATH_BYTES])
{
    append_number(append_text(path, "/proc/self/fd/"), (uint64_t)fd);
}

bool path_of_fd(int fd, char *path)
{
    if (!path) {
        return false;
    }
    char link[FD_PATH_BYTES];
    proc_path_of_fd(fd, link);
    ssize_t length = sys_readlink(AT_FDCWD, link, path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = '\0';
    return path[0] == '/';
}

bool path_of_name(int folder, const char *name, char *path)
{
    size_t base_length;
    const char *base = base_name(name, &base_length);
    size_t parent_length = (size_t)(base - name);
    if (!path || parent_length + 2 > PATH_MAX) {
        return false;
    }
    memcpy(path, name, parent_length);
    append_text(path + parent_length, ".");
    int parent = sys_open(folder, path, O_PATH | O_DIRECTORY | O_CLOEXEC, 0);
    if (parent < 0) {
        return false;
    }
    bool found = path_of_fd(parent, path);
    sys_close(parent);
    size_t length = path[0] && path[1] ? strlen(path) : 0;
    if (!found || length + base_length + 2 > PATH_MAX) {
        return false;
    }
    path[length] = '/';
    memcpy(path + length + 1, base, base_length);
    path[length + 1 + base_length] = '\0';
    return true;
}

bool find_line(const char *path, char *buffer, size_t size, bool (*visit)(char *line, void *context), void *context)
{
    int fd = sys_open(AT_FDCWD, path, O_RDONLY | O_CLOEXEC, 0);
    if (fd < 0) {
        return false;
    }
    bool found = false;
    size_t filled = 0;
    ssize_t count;
    while (!found && (count = syscall(SYS_read, fd, buffer + filled, size - filled)) > 0) {
        char *line = buffer;
        char *end = buffer + filled + count;
        char *newline;
        while (!found && (newline = memchr(line, '\n', (size_t)(end - line)))) {
            *newline = '\0';
            found = visit(line, context);
            line = newline + 1;
        }
        filled = (size_t)(end - line) % size;
        if (!found) {
            memmove(buffer, line, filled);
        }
    }
    sys_close(fd);
    return found;
}

void *take_scratch(size_t size)
{
    long address = syscall(SYS_mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1L, 0L);
    return address == -1 ? NULL : (void *)address;
}

void free_scratch(void *scratch, size_t size)
{
    syscall(SYS_munmap, scratch, size);
}

char *take_path(void)
{
    for (int i = 0; i < SPARE_PATHS; i++) {
        if (SWAP_IF(is_path_taken[i], false, true)) {
            return spare_paths[i];
        }
    }
    return take_scratch(PATH_MAX);
}

void free_path(char **path)
{
    uintptr_t index = ((uintptr_t)*path - (uintptr_t)spare_paths) / PATH_MAX;
    if (index < SPARE_PATHS) {
        STORE(is_path_taken[index], false);
    } else if (*path) {
        free_scratch(*path, PATH_MAX);
    }
}
