/* Uses corners of libc that the library stands in for. The first argument says which. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)

static void on_signal(int number)
{
    printf("got %d\n", number);
}

static void set_handlers(void)
{
    struct sigaction action;
    siginterrupt(SIGTERM, 1);
    signal(SIGTERM, on_signal);
    sigaction(SIGTERM, NULL, &action);
    printf("%x %d\n", action.sa_flags, sigismember(&action.sa_mask, SIGTERM));
    printf("%d\n", sigset(SIGTERM, on_signal) == on_signal);
    printf("%d\n", sigset(SIGBUS, SIG_DFL) == SIG_DFL);
    printf("%d\n", sysv_signal(SIGTERM, on_signal) == on_signal);
    raise(SIGTERM);
    printf("%d\n", signal(SIGTERM, SIG_IGN) == SIG_DFL);
}

static void confine_by_filter(void)
{
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(write), ALLOW(openat), ALLOW(exit),
                                  BPF_STMT(BPF_RET, SECCOMP_RET_KILL)};
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program);
    write(open("out", O_CREAT | O_WRONLY, 0600), "a", 1);
}

int main(int count, char **words)
{
    if (!strcmp(words[1], "signals")) {
        set_handlers();
        return 0;
    }
    if (!strcmp(words[1], "filter")) {
        confine_by_filter();
    } else {
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT);
    }
    write(1, "confined\n", 9);
    syscall(SYS_exit, 0);
}
