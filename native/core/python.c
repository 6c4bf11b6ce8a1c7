#include "core/python.h"

#include <stdlib.h>

#include "base/sys.h"

extern int Py_IsInitialized(void) __attribute__((weak, visibility("default")));

bool is_running_python(void)
{
    return Py_IsInitialized && Py_IsInitialized();
}

/* The folder with elbowroom's sitecustomize goes on PYTHONPATH only in a Python that is about to start, and that module
 * takes it off again. Scripts test the variable, extend it and replace it, and must find it as they left it. */
__attribute__((constructor)) static void offer_sitecustomize(void)
{
    const char *boot = Py_IsInitialized && !Py_IsInitialized() ? getenv("ELBOWROOM_BOOT") : NULL;
    if (!boot) {
        return;
    }
    int saved = errno;
    const char *own = getenv("PYTHONPATH");
    size_t size = strlen(boot) + (own ? strlen(own) : 0) + 2;
    char *joined = take_scratch(size);
    if (joined) {
        char *end = append_text(joined, boot);
        if (own && *own) {
            append_text(append_text(end, ":"), own);
        }
        setenv("PYTHONPATH", joined, true);
        free_scratch(joined, size);
    }
    errno = saved;
}
