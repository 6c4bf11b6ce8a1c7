"""The mover: a process beside the supervisor that moves the job's memory to disk when it nears its limit.

`handle` is the supervisor's end of it and `process` its main loop; `moves` is one move from stop to release.
docs/internals/memory.md walks through it.
"""
