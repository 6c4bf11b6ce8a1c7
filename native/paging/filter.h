/* The seccomp filter that brings to the mover every call which would treat moved memory as the file that it now is. */
#ifndef ELBOWROOM_FILTER_H
#define ELBOWROOM_FILTER_H

/* Spelled out, because the oldest supported headers lack them. */
#define ADVICE_FREE 8
#define ADVICE_DONTNEED_LOCKED 24
#define ADVICE_GUARD_INSTALL 102

#define ALREADY_FILTERED 0x7fffffff

/* Puts the filter on all threads. Returns the descriptor to listen on, ALREADY_FILTERED, or minus an errno. */
long install_filter(void);

#endif
