/* Stands in front of the job's handlers for three signals, unseen by the job. INT and TERM end this process's holds,
 * whichever thread they land on. BUS may be a full disk under a mapped file. */
#include "hooks/signals.h"

#include <signal.h>

#include "base/hooks.h"
#include "core/interrupts.h"
#include "core/link.h"
#include "hooks/mappings.h"

static struct sigaction wanted_actions[3];

static int install(int number, const struct sigaction *action, struct sigaction *old);

static struct sigaction *wanted_for(int number)
{
    int index = number == SIGINT ? 0 : number == SIGTERM ? 1 : number == SIGBUS ? 2 : -1;
    return index < 0 ? NULL : &wanted_actions[index];
}

static void stand_in(int number, siginfo_t *info, void *context)
{
    int saved = errno;
    bool is_fault = number == SIGBUS && info->si_code > 0;
    bool rescued = is_fault && info->si_code == BUS_ADRERR && rescue_mapped_page(info->si_addr);
    if (number != SIGBUS) {
        note_interrupt();
    }
    errno = saved;
    if (rescued) {
        return;
    }
    struct sigaction wanted = *wanted_for(number);
    if (wanted.sa_handler == SIG_DFL || wanted.sa_flags & (int)SA_RESETHAND) {
        install(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    }
    if (wanted.sa_handler == SIG_DFL) {
        raise(number);
    } else if (wanted.sa_flags & SA_SIGINFO) {
        wanted.sa_sigaction(number, info, context);
    } else {
        wanted.sa_handler(number);
    }
}

/* Where the job has no handler, INT and TERM end it, and its holds with it. */
static bool needs_stand_in(int number, const struct sigaction *action)
{
    bool is_default = action->sa_handler == SIG_DFL;
    return action->sa_handler != SIG_IGN && (number == SIGBUS || !is_default) && guard_page() && !is_borrowing_memory();
}

static int guard_action(int number, const struct sigaction *action, struct sigaction *old)
{
    struct sigaction *wanted = wanted_for(number);
    if (!wanted) {
        return install(number, action, old);
    }
    struct sigaction wanted_before = *wanted;
    struct sigaction ours;
    if (action && (action->sa_sigaction == stand_in || needs_stand_in(number, action))) {
        ours = *action;
        if (action->sa_sigaction != stand_in) { /* it is, when a call that we do not hook has handed it out */
            sigset_t all;
            sigset_t mask;
            sigfillset(&all);
            sigprocmask(SIG_BLOCK, &all, &mask);
            *wanted = *action;
            sigprocmask(SIG_SETMASK, &mask, NULL);
        }
        ours.sa_sigaction = stand_in;
        ours.sa_flags = (ours.sa_flags | SA_SIGINFO) & ~(int)SA_RESETHAND;
        action = &ours;
    }
    int result = install(number, action, old);
    if (result == 0 && old && old->sa_sigaction == stand_in) {
        int emulated = SA_SIGINFO | (int)SA_RESETHAND;
        old->sa_sigaction = wanted_before.sa_sigaction;
        old->sa_flags = (old->sa_flags & ~emulated) | (wanted_before.sa_flags & emulated);
    }
    return result;
}

HOOK(int, sigaction, (int number, const struct sigaction *action, struct sigaction *old))
{
    return guard_action(number, action, old);
}

static int install(int number, const struct sigaction *action, struct sigaction *old)
{
    return REAL(sigaction)(number, action, old);
}

static void take_over(int number)
{
    struct sigaction current;
    if (install(number, NULL, &current) == 0 && needs_stand_in(number, &current)) {
        guard_action(number, &current, NULL);
    }
}

/* Each of these chooses flags and a mask in its own way, so libc does that, and the stand-in is put back afterwards. */
static sighandler_t guard_handler(sighandler_t (*real)(int, sighandler_t), int number, sighandler_t handler)
{
    struct sigaction *wanted = wanted_for(number);
    if (!wanted) {
        return real(number, handler);
    }
    sighandler_t wanted_before = wanted->sa_handler;
    sighandler_t old = real(number, handler);
    if (old != SIG_ERR) {
        take_over(number);
    }
    return (function)old == (function)stand_in ? wanted_before : old;
}

#define SETS_HANDLER(name)                                                                                             \
    HOOK(sighandler_t, name, (int number, sighandler_t handler))                                                       \
    {                                                                                                                  \
        return guard_handler(REAL(name), number, handler);                                                             \
    }

SETS_HANDLER(signal)
SETS_HANDLER(bsd_signal)
SETS_HANDLER(sysv_signal)
SETS_HANDLER(__sysv_signal) /* what `signal` becomes in a program built for strict ISO C */
SETS_HANDLER(sigset)

void take_over_signals(void)
{
    forget_interrupt();
    take_over(SIGINT);
    take_over(SIGTERM);
    take_over(SIGBUS);
}
