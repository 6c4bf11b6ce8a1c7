/* A process that confines itself with seccomp may be killed for any system call that the library adds to its own, so
 * the library leaves it. A filter can be installed by a raw call, but only after PR_SET_NO_NEW_PRIVS, or by root. */
#include <stdarg.h>

#include "base/hooks.h"
#include "core/link.h"
#include "paging/port.h"

#define SET_SECCOMP 22
#define SET_NO_NEW_PRIVS 38

HOOK(int, prctl, (int option, ...))
{
    unsigned long arguments[4];
    va_list rest;
    va_start(rest, option);
    for (int i = 0; i < 4; i++) {
        arguments[i] = va_arg(rest, unsigned long);
    }
    va_end(rest);
    bool confines = (option == SET_SECCOMP || option == SET_NO_NEW_PRIVS) && guard_page() && !is_borrowing_memory();
    int result = IS_RESOLVED(prctl)
                     ? REAL(prctl)(option, arguments[0], arguments[1], arguments[2], arguments[3])
                     : (int)syscall(SYS_prctl, option, arguments[0], arguments[1], arguments[2], arguments[3]);
    if (confines && result == 0) {
        STORE(attached_page, NULL);
        close_port();
    }
    return result;
}
