/* Whether this process is a Python, which is known by the interpreter's own symbols. */
#ifndef ELBOWROOM_PYTHON_H
#define ELBOWROOM_PYTHON_H

#include <stdbool.h>

bool is_running_python(void);

#endif
