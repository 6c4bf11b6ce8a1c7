#include "hooks/semaphores.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdarg.h>
#include <sys/mman.h>

#include "base/hooks.h"
#include "core/link.h"
#include "core/rlimits.h"
#include "hooks/stand_ins.h"
#include "shm/lifted_links.h"
#include "shm/places.h"
#include "shm/segments.h"

#define PREFIX "sem."
#define MOST_SEMAPHORES (1 << 16) /* the kernel allows no more mappings than this by default */
#define TMPFILE_FLAGS (020000000 | O_DIRECTORY)

/* POSIX has every sem_open of a name return the same address until the last sem_close. */
static struct lifted_semaphore {
    uint64_t inode;
    sem_t *address;
    int opens;
} semaphores[MOST_SEMAPHORES];
static int semaphore_count;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_table(void)
{
    pthread_mutex_lock(&table_lock);
}

static void unlock_table(void)
{
    pthread_mutex_unlock(&table_lock);
}

void guard_semaphores_across_fork(void)
{
    pthread_atfork(lock_table, unlock_table, unlock_table);
}

/* Closes `fd`. */
static sem_t *map_semaphore(int fd)
{
    struct file_stat file_stat;
    if (!stat_of_fd(fd, &file_stat)) {
        return SEM_FAILED;
    }
    lock_table();
    int i = 0;
    while (i < semaphore_count && semaphores[i].inode != file_stat.inode) {
        i++;
    }
    errno = EMFILE;
    if (i == semaphore_count && i < MOST_SEMAPHORES) {
        sem_t *address = mmap(NULL, sizeof(sem_t), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        semaphores[i] = (struct lifted_semaphore){file_stat.inode, address, 0};
        semaphore_count += address != MAP_FAILED;
    }
    sem_t *semaphore = SEM_FAILED;
    if (i < semaphore_count) {
        semaphores[i].opens++;
        semaphore = semaphores[i].address;
    }
    unlock_table();
    sys_close(fd);
    return semaphore;
}

static bool unmap_semaphore(sem_t *semaphore)
{
    lock_table();
    int i = semaphore_count - 1;
    while (i >= 0 && semaphores[i].address != semaphore) {
        i--;
    }
    if (i >= 0 && --semaphores[i].opens == 0) {
        munmap(semaphore, sizeof(sem_t));
        semaphores[i] = semaphores[--semaphore_count];
    }
    unlock_table();
    return i >= 0;
}

/* Reading the umask means changing it, under the feet of other threads. Let the kernel apply it. */
static mode_t after_umask(mode_t mode)
{
    struct file_stat file_stat = {.mode = mode & 0700};
    int fd = sys_open(AT_FDCWD, SHM_FOLDER, TMPFILE_FLAGS | O_RDWR | O_CLOEXEC, mode);
    if (fd >= 0) {
        stat_of_fd(fd, &file_stat);
        sys_close(fd);
    }
    return file_stat.mode & 0777;
}

static SLOW_PATH sem_t *create_lifted(const char *path, mode_t mode, unsigned value)
{
    struct place place = {.request = {.flags = REQUEST_SEGMENT, .need_bytes = sizeof(sem_t)}};
    append_text(place.request.path, path);
    const char *backing = ask_for_place(&place);
    int fd = backing ? sys_open(AT_FDCWD, backing, O_RDWR | O_CLOEXEC, 0) : -1;
    sem_t *semaphore = SEM_FAILED;
    if (fd >= 0 && syscall(SYS_ftruncate, fd, sizeof(sem_t)) == 0 && syscall(SYS_fchmod, fd, after_umask(mode)) == 0) {
        semaphore = map_semaphore(fd);
    } else if (fd >= 0) {
        sys_close(fd);
    }
    int error = ENOSPC;
    /* The name comes last, so that nobody can find the semaphore before it has its value. */
    if (semaphore != SEM_FAILED && (sem_init(semaphore, 1, value) != 0 || !make_link(backing, path))) {
        error = errno;
        unmap_semaphore(semaphore);
        semaphore = SEM_FAILED;
    }
    leave_place(&place, semaphore != SEM_FAILED);
    errno = error;
    return semaphore;
}

HOOK(sem_t *, sem_open, (const char *name, int flags, ...))
{
    mode_t mode = 0;
    unsigned value = 0;
    if (flags & O_CREAT) {
        va_list rest;
        va_start(rest, flags);
        mode = va_arg(rest, mode_t);
        value = va_arg(rest, unsigned);
        va_end(rest);
    }
    char path[SHM_PATH_BYTES];
    if (!LOAD(attached_page) || !shm_path(PREFIX, name, path)) {
        return REAL(sem_open)(name, flags, mode, value);
    }
    int saved = errno;
    sem_t *semaphore;
    do {
        struct file_stat file_stat;
        bool is_new = flags & O_CREAT && (flags & O_EXCL || !name_exists(AT_FDCWD, path));
        RETRY_PAST_FILE_LIMIT((semaphore = REAL(sem_open)(name, flags, mode, value)) == SEM_FAILED);
        if (semaphore != SEM_FAILED && is_new && stat_of_name(AT_FDCWD, path, &file_stat)) {
            note_segment(path, &file_stat);
        } else if (semaphore == SEM_FAILED && errno == ELOOP) {
            semaphore = map_semaphore(open_stand_in(path, O_RDWR | O_CLOEXEC));
        } else if (semaphore == SEM_FAILED && errno == ENOSPC) {
            semaphore = create_lifted(path, mode, value);
        }
    } while (semaphore == SEM_FAILED &&
             (clear_stale_link(AT_FDCWD, path, flags) || (errno == EEXIST && !(flags & O_EXCL))));
    errno = semaphore == SEM_FAILED ? errno : saved;
    return semaphore;
}

HOOK(int, sem_close, (sem_t * semaphore))
{
    return unmap_semaphore(semaphore) ? 0 : REAL(sem_close)(semaphore);
}

HOOK(int, sem_unlink, (const char *name))
{
    return unlink_segment(REAL(sem_unlink), PREFIX, name);
}
