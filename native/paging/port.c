#include "paging/port.h"

#include <sys/prctl.h>

#define MEMBER_PROBES 32
#define PR_SET_PTRACER_OPTION 0x59616d61

/* The mover finds it by its first word, so it has to be in the data that the file brings. */
struct port port __attribute__((aligned(PORT_ALIGNMENT))) = {.magic = PORT_MAGIC};

static void register_member(struct paging *paging)
{
    uint64_t pid = (uint64_t)syscall(SYS_getpid);
    uint64_t member = (uintptr_t)&port / PORT_ALIGNMENT << MEMBER_PID_BITS | pid;
    for (uint64_t probe = 0; probe < MEMBER_PROBES; probe++) {
        if (SWAP_IF(paging->members[(pid + probe) % MEMBER_SLOTS], 0, member)) {
            return;
        }
    }
}

void open_port(struct shared_state *page, bool has_own_pid)
{
    int64_t mover_pid = page ? LOAD(page->paging.mover_pid) : 0;
    STORE(port.mover_pid, mover_pid);
    if (mover_pid && has_own_pid) {
        /* Under Yama's scope 1 only an ancestor may trace a process, or the one that it names. */
        syscall(SYS_prctl, PR_SET_PTRACER_OPTION, mover_pid, 0L, 0L, 0L);
        register_member(&page->paging);
    }
}

void close_port(void)
{
    STORE(port.mover_pid, 0);
}

/* The pass is wiped afterwards, or the job's next call might carry it by chance. */
long unfiltered_call(long number, long first, long second, long third, long fourth, long fifth)
{
#ifdef __x86_64__
    register long r10 __asm__("r10") = fourth;
    register long r8 __asm__("r8") = fifth;
    register long r9 __asm__("r9") = FILTER_PASS;
    __asm__ volatile("syscall; xor %%r9d, %%r9d"
                     : "+a"(number), "+r"(r9)
                     : "D"(first), "S"(second), "d"(third), "r"(r10), "r"(r8)
                     : "rcx", "r11", "memory", "cc");
    return number;
#else
    register long x8 __asm__("x8") = number;
    register long x0 __asm__("x0") = first;
    register long x1 __asm__("x1") = second;
    register long x2 __asm__("x2") = third;
    register long x3 __asm__("x3") = fourth;
    register long x4 __asm__("x4") = fifth;
    register long x5 __asm__("x5") = FILTER_PASS;
    __asm__ volatile("svc 0; mov x5, 0" : "+r"(x0), "+r"(x5) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4) : "memory");
    return x0;
#endif
}
