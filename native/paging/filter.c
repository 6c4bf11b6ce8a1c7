#include "paging/filter.h"

#include <sys/mman.h>

#include "paging/port.h"

#ifdef __x86_64__
#define OWN_ARCHITECTURE 0xc000003eU
#define CALL_SECCOMP 317
#else
#define OWN_ARCHITECTURE 0xc00000b7U
#define CALL_SECCOMP 277
#endif
#define CALL_PROCESS_MADVISE 440
#define SET_MODE_FILTER 1
#define SET_NO_NEW_PRIVS 38
#define FILTER_FLAGS (1 | 4 | 8 | 16) /* all threads, no slower speculation, a listener, and failure as an errno */

/* An advice that does not exist, and the answer by which a process knows that it has the filter. */
#define ADVICE_PROBE 0x656c62
#define PROBE_ERROR 0xe1b

struct instruction {
    uint16_t code;
    uint8_t if_true, if_false;
    uint32_t value;
};

#define LOAD_WORD(offset) {0x20, 0, 0, offset}
#define ARGUMENT(index) (16 + 8 * (index))
#define RETURN(action) {0x06, 0, 0, action}
/* At the instruction `here`: goes to `then` if the word is `value`, and else to `otherwise`. */
#define BRANCH(here, value, then, otherwise) {0x15, (then) - (here) - 1, (otherwise) - (here) - 1, value}

enum {
    ASK = 18,
    REFUSE_IF_DISCARDING = 19,
    REFUSE = 24,
    ALLOW = 25,
    PROBE = 26
};

static const struct instruction program[] = {
    LOAD_WORD(4),
    BRANCH(1, OWN_ARCHITECTURE, 2, ALLOW),
    LOAD_WORD(0),
    BRANCH(3, CALL_PROCESS_MADVISE, REFUSE_IF_DISCARDING, 4),
    BRANCH(4, SYS_madvise, 6, 5),
    BRANCH(5, SYS_mremap, 6, ALLOW),
    LOAD_WORD(ARGUMENT(5)),
    BRANCH(7, (uint32_t)FILTER_PASS, 8, 10),
    LOAD_WORD(ARGUMENT(5) + 4),
    BRANCH(9, (uint32_t)(FILTER_PASS >> 32), ALLOW, 10),
    LOAD_WORD(0),
    BRANCH(11, SYS_mremap, ASK, 12),
    LOAD_WORD(ARGUMENT(2)),
    BRANCH(13, MADV_DONTNEED, ASK, 14),
    BRANCH(14, ADVICE_FREE, ASK, 15),
    BRANCH(15, ADVICE_DONTNEED_LOCKED, ASK, 16),
    BRANCH(16, ADVICE_GUARD_INSTALL, ASK, 17),
    BRANCH(17, ADVICE_PROBE, PROBE, ALLOW),
    [ASK] = RETURN(0x7fc00000),
    /* Before Linux 6.13 process_madvise refused these itself, so its callers know what to do. */
    [REFUSE_IF_DISCARDING] = LOAD_WORD(ARGUMENT(3)),
    BRANCH(20, MADV_DONTNEED, REFUSE, 21),
    BRANCH(21, ADVICE_FREE, REFUSE, 22),
    BRANCH(22, ADVICE_DONTNEED_LOCKED, REFUSE, 23),
    BRANCH(23, ADVICE_GUARD_INSTALL, REFUSE, ALLOW),
    [REFUSE] = RETURN(0x50000 | EINVAL),
    [ALLOW] = RETURN(0x7fff0000),
    [PROBE] = RETURN(0x50000 | PROBE_ERROR),
};

long install_filter(void)
{
    struct {
        unsigned short count;
        const struct instruction *first;
    } filter = {sizeof program / sizeof *program, program};
    long listener = unfiltered_call(CALL_SECCOMP, SET_MODE_FILTER, FILTER_FLAGS, (long)&filter, 0, 0);
    if (listener == -EACCES) {
        unfiltered_call(SYS_prctl, SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        listener = unfiltered_call(CALL_SECCOMP, SET_MODE_FILTER, FILTER_FLAGS, (long)&filter, 0, 0);
    }
    if (listener != -EBUSY) {
        return listener;
    }
    /* A process can have one listener. That may be a mover's, from an earlier move or from its parent. */
    int saved = errno;
    bool is_ours = syscall(SYS_madvise, 0L, 0L, ADVICE_PROBE, 0L, 0L, 0L) != 0 && errno == PROBE_ERROR;
    errno = saved;
    return is_ours ? ALREADY_FILTERED : -EBUSY;
}
