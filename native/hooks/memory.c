/* madvise and mremap. Once memory has been moved, the filter hands these calls to the mover. The hooks spare madvise
 * that trip, and do the mover's part themselves where it cannot: when it is gone, or may not trace this process. */
#include <stdarg.h>
#include <sys/mman.h>

#include "base/hooks.h"
#include "core/link.h"
#include "paging/moved.h"
#include "paging/port.h"

/* The errors of a call that the filter has kept from the kernel. */
static bool was_kept_back(int error)
{
    return error == ENOSYS || error == EINTR || error == EPERM;
}

static long as_libc_result(long result, int saved)
{
    errno = is_error(result) ? (int)-result : saved;
    return is_error(result) ? -1 : result;
}

/* The pass goes through glibc's function, which leaves a sixth argument where it is. A library that watches that
 * function, as UCX does, thus still sees the call. */
static long advise_through(function real, void *start, size_t bytes, int advice)
{
    int (*with_pass)(void *, size_t, int, long, long, long) = (__typeof__(with_pass))real;
    long result = with_pass(start, bytes, advice, 0, 0, FILTER_PASS) == 0 ? 0 : -errno;
#ifdef __x86_64__
    __asm__ volatile("xor %%r9d, %%r9d" : : : "r9", "cc");
#else
    __asm__ volatile("mov x5, 0" : : : "x5");
#endif
    return result;
}

/* numpy asks for huge pages for a large array just before it fills that, at several times the usual speed. */
static void warn_of_overshoot(size_t bytes)
{
    struct shared_state *page = guard_page();
    if (page && bytes > (size_t)LOAD(page->paging.room_bytes)) {
        STORE(page->paging.overshoot_ms, now_ms());
    }
}

HOOK(int, madvise, (void *start, size_t bytes, int advice))
{
    int saved = errno;
    if (advice == MADV_HUGEPAGE) {
        warn_of_overshoot(bytes);
    }
    long result = IS_RESOLVED(madvise) ? advise_through((function)REAL(madvise), start, bytes, advice) : -ENOSYS;
    if (was_kept_back((int)-result)) {
        result = unfiltered_call(SYS_madvise, (long)start, (long)bytes, advice, 0, 0);
    }
    return (int)as_libc_result(complete_advice((uintptr_t)start, bytes, advice, result), saved);
}

HOOK(void *, mremap, (void *start, size_t old_bytes, size_t new_bytes, int flags, ...))
{
    int saved = errno;
    va_list rest;
    va_start(rest, flags);
    void *wanted = flags & ~MREMAP_MAYMOVE ? va_arg(rest, void *) : NULL;
    va_end(rest);
    if (IS_RESOLVED(mremap)) {
        void *result = REAL(mremap)(start, old_bytes, new_bytes, flags, wanted);
        if (result != MAP_FAILED || !(was_kept_back(errno) || (errno == EFAULT && LOAD(port.generation)))) {
            return result;
        }
    }
    return (void *)as_libc_result(remap((uintptr_t)start, old_bytes, new_bytes, flags, (uintptr_t)wanted), saved);
}
