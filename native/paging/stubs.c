/* Where the mover points a stopped thread. supervisor/mover/registers.py writes the frames that these read.
 *
 * `elbowroom_detour` calls a C function with the frame, and goes on to `elbowroom_park`. That waits until the port is
 * not busy, and then gives the thread the signal mask and the registers in its frame. Its sched_yield ends at
 * `elbowroom_parked`, which is where a live mover takes the thread back. */
#include "paging/stubs.h"

#include <stddef.h>

#include "paging/agent.h"
#include "paging/port.h"
#include "paging/redo.h"

#define AGENT_STACK_BYTES (64 << 10)

_Static_assert(offsetof(struct port, is_busy) == 16 && sizeof(struct call) == 64, "the stubs spell these out");

#ifdef __x86_64__
#define FRAME_BYTES 256
/* rbx: the frame. rax: the function. After its call, a frame has the top of a free stack; then the mask, ten registers
 * and a place just below the thread's red zone; then the flags and the address that go to that place. All of it is
 * copied first, since a signal may come once the mask is back. iretq would be shorter, but QEMU's emulation faults on
 * it. */
__asm__(".text\n"
        "elbowroom_detour:\n"
        "    cld\n"
        "    mov %rax, %r11\n"
        "    sub $2688, %rsp\n" /* the x87, SSE, AVX and AVX-512 registers, which C code may use */
        "    and $-64, %rsp\n"
        "    lea 512(%rsp), %rdi\n"
        "    mov $8, %ecx\n"
        "    xor %eax, %eax\n"
        "    rep stosq\n"
        "    mov $0xe7, %eax\n"
        "    xor %edx, %edx\n"
        "    xsave64 (%rsp)\n"
        "    mov %rbx, %rdi\n"
        "    call *%r11\n"
        "    mov $0xe7, %eax\n"
        "    xor %edx, %edx\n"
        "    xrstor64 (%rsp)\n"
        "    mov 56(%rbx), %rax\n" /* the call's result becomes the thread's rax */
        "    mov %rax, 80(%rbx)\n"
        "elbowroom_park:\n"
        "    mov $24, %eax\n" /* sched_yield */
        "    syscall\n"
        "elbowroom_parked:\n"
        "    cmpq $0, port+16(%rip)\n"
        "    jne elbowroom_park\n"
        "    mov 64(%rbx), %rsp\n"
        "    mov 160(%rbx), %rax\n"
        "    pushq 168(%rbx); popq (%rax)\n"
        "    pushq 176(%rbx); popq 8(%rax)\n"
        "    mov $12, %ecx\n"
        "1:  pushq 64(%rbx,%rcx,8)\n"
        "    loop 1b\n"
        "    mov $14, %eax\n" /* rt_sigprocmask(SIG_SETMASK, ...) */
        "    mov $2, %edi\n"
        "    mov %rsp, %rsi\n"
        "    xor %edx, %edx\n"
        "    mov $8, %r10d\n"
        "    syscall\n"
        "    pop %rax\n"
        "    pop %rax; pop %rdi; pop %rsi; pop %rdx; pop %r10; pop %r8; pop %r9; pop %rcx; pop %r11; pop %rbx\n"
        "    pop %rsp\n"
        "    popfq\n"
        "    ret $128\n"
        "elbowroom_stubs_end:\n");
#else
#define FRAME_BYTES 4096
/* x19: the frame. x16: the function. After its call, a frame is a signal's, since only rt_sigreturn sets every
 * register. */
__asm__(".text\n"
        ".balign 4\n"
        "elbowroom_detour:\n"
        "    mov x0, x19\n"
        "    blr x16\n"
        "    ldr x0, [x19, 56]\n" /* the call's result becomes the thread's x0 */
        "    str x0, [x19, 376]\n"
        "elbowroom_park:\n"
        "    mov x8, 124\n" /* sched_yield */
        "    svc 0\n"
        "elbowroom_parked:\n"
        "    adrp x0, port\n"
        "    add x0, x0, :lo12:port\n"
        "    add x0, x0, 16\n"
        "    ldar x0, [x0]\n"
        "    cbnz x0, elbowroom_park\n"
        "    add sp, x19, 64\n"
        "    mov x8, 139\n" /* rt_sigreturn */
        "    svc 0\n"
        "elbowroom_stubs_end:\n");
#endif

__asm__(".globl elbowroom_detour, elbowroom_park, elbowroom_parked, elbowroom_stubs_end\n"
        ".hidden elbowroom_detour, elbowroom_park, elbowroom_parked, elbowroom_stubs_end\n");

#define STUB(name) extern const char name[] __attribute__((visibility("hidden")))
STUB(elbowroom_detour);
STUB(elbowroom_park);
STUB(elbowroom_parked);
STUB(elbowroom_stubs_end);

/* Untouched, and so no memory, until the process is first moved. */
static struct {
    char frames[PORT_THREADS * FRAME_BYTES];
    char stack[AGENT_STACK_BYTES];
    struct order order;
} scratch __attribute__((aligned(64)));

static void serve(struct call *unused)
{
    (void)unused;
    serve_mover(&scratch.order);
}

void describe_stubs(void)
{
    port.detour = (uintptr_t)elbowroom_detour;
    port.park = (uintptr_t)elbowroom_park;
    port.parked = (uintptr_t)elbowroom_parked;
    port.stubs_end = (uintptr_t)elbowroom_stubs_end;
    port.serve = (uintptr_t)serve;
    port.redo = (uintptr_t)redo_call;
    port.finish = (uintptr_t)finish_call;
    port.frames = (uintptr_t)scratch.frames;
    port.stack_top = (uintptr_t)(scratch.stack + AGENT_STACK_BYTES);
    port.scratch_end = (uintptr_t)(&scratch + 1);
}
