#include "shm/own_tensors.h"

#include "core/descriptors.h"
#include "core/link.h"
#include "shm/places.h"

#define NO_TENSOR (-1)
#define BEING_MADE (-2)
#define OWN_PREFIX "/dev/shm/torch_"
#define MEMORY_NAME "elbowroom-segment" /* as the supervisor names those that it makes */
#define MEMORY_CLOEXEC 1

int own_tensor_fd = NO_TENSOR;
static char own_path[80];
static struct file_stat empty_file;
static bool unlinks_its_tensors;

/* torch puts the maker's id in the name. */
static bool is_named_for_this_process(const char *path)
{
    char prefix[sizeof OWN_PREFIX + 24];
    append_text(append_number(append_text(prefix, OWN_PREFIX), (uint64_t)syscall(SYS_getpid)), "_");
    return !strncmp(path, prefix, strlen(prefix));
}

static bool learn_name(int fd)
{
    char fd_path[FD_PATH_BYTES];
    proc_path_of_fd(fd, fd_path);
    ssize_t length = sys_readlink(AT_FDCWD, fd_path, own_path, sizeof own_path);
    if (length <= 0 || length == sizeof own_path) {
        return false;
    }
    own_path[length] = '\0';
    return is_named_for_this_process(own_path);
}

static bool swap_in_memory(int fd)
{
    int memory = sys_make_descriptor(SYS_memfd_create, (long)MEMORY_NAME, MEMORY_CLOEXEC, 0, 0);
    if (memory < 0) {
        return false;
    }
    bool is_swapped = syscall(SYS_dup3, memory, fd, O_CLOEXEC) == fd;
    sys_close(memory);
    return is_swapped;
}

bool give_own_memory(int fd, const struct file_stat *file_stat)
{
    if (!LOAD(unlinks_its_tensors) || file_stat->links != 1 || !SWAP_IF(own_tensor_fd, NO_TENSOR, BEING_MADE)) {
        return false;
    }
    int saved = errno;
    bool is_given = learn_name(fd) && swap_in_memory(fd);
    if (is_given) {
        empty_file = *file_stat;
        hint_kind(fd, KIND_LIFTED);
    }
    STORE(own_tensor_fd, is_given ? fd : NO_TENSOR);
    errno = saved;
    return is_given;
}

void note_unlinked_segment(const char *path)
{
    int fd = LOAD(own_tensor_fd);
    if (fd >= 0 && !strncmp(path, own_path, sizeof own_path)) {
        (void)SWAP_IF(own_tensor_fd, fd, NO_TENSOR);
    } else if (!LOAD(unlinks_its_tensors) && is_named_for_this_process(path)) {
        STORE(unlinks_its_tensors, true);
    }
}

static bool link_name_to_memory(int fd, struct place *place)
{
    struct file_stat memory;
    if (!stat_of_fd(fd, &memory) || syscall(SYS_fchmod, fd, empty_file.mode & 07777) != 0) {
        return false;
    }
    place->request.flags = REQUEST_SEGMENT;
    place->request.fd = fd;
    place->request.inode = memory.inode;
    append_text(place->request.call, "close");
    append_text(place->request.path, own_path);
    const char *backing = ask_for_place(place);
    bool is_linked = backing && replace_name(own_path, backing, &empty_file);
    leave_place(place, is_linked);
    return is_linked;
}

SLOW_PATH void hand_over_own_tensor(int fd)
{
    if (is_borrowing_memory() || !SWAP_IF(own_tensor_fd, fd, BEING_MADE)) {
        return;
    }
    int saved = errno;
    struct place *place = take_scratch(sizeof *place);
    if (!place || !link_name_to_memory(fd, place)) {
        sys_unlink(own_path); /* a reader then gets an error, where the empty file could give it zeros */
    }
    if (place) {
        free_scratch(place, sizeof *place);
    }
    forget_own_tensors();
    errno = saved;
}

void forget_own_tensors(void)
{
    STORE(unlinks_its_tensors, false);
    STORE(own_tensor_fd, NO_TENSOR);
}
