/* How a libc function is replaced. Each HOOK adds itself to one list, which hooks.c resolves and rebind.c walks. */
#ifndef ELBOWROOM_HOOKS_H
#define ELBOWROOM_HOOKS_H

#include <stdbool.h>
#include <stddef.h>

typedef void (*function)(void);

struct hook {
    const char *name;
    function replacement;
    function real;
};

extern struct hook __start_elbowroom_hooks[] __attribute__((visibility("hidden")));
extern struct hook __stop_elbowroom_hooks[] __attribute__((visibility("hidden")));

#define EXPORT __attribute__((visibility("default")))

/* The definition has a name of its own and is exported through an alias, so that libc's declaration, with its
 * fortified and `nonnull` variants, has no say in it. */
#define HOOK(type, name, parameters)                                                                                   \
    static type hook_##name parameters;                                                                                \
    extern __typeof__(hook_##name) export_##name __asm__(#name) __attribute__((alias("hook_" #name))) EXPORT;          \
    static struct hook entry_##name                                                                                    \
        __attribute__((section("elbowroom_hooks"), used, aligned(8))) = {#name, (function)hook_##name, NULL};          \
    static type hook_##name parameters

/* The next definition of the function; NULL where this glibc is too old to have one. */
#define REAL(name) ((__typeof__(&hook_##name))(entry_##name.real ? entry_##name.real : resolve_hook(&entry_##name)))

/* False before this library's constructor. An allocator that is starting up may deadlock in dlsym, so the few calls
 * that allocators make go straight to the kernel until then. */
#define IS_RESOLVED(name) (entry_##name.real || (are_hooks_ready && resolve_hook(&entry_##name)))

extern bool are_hooks_ready __attribute__((visibility("hidden")));

void prepare_hooks(void);
function resolve_hook(struct hook *hook);
void resolve_all_hooks(void);

/* As dlsym with RTLD_NEXT, for a symbol of glibc. For the constructor and for attaching. */
function find_next(const char *name);

#endif
