"""Lets in the job's processes that run in a sandbox, and says so where one cannot be guarded.

docs/internals/safety.md says who gets the shared page, and why another user never does.
"""

import contextlib
import os
import socket
from functools import partial

from elbowroom.limits.mounts import SHM
from elbowroom.protocol import requests
from elbowroom.protocol.requests import Request, RequestType
from elbowroom.supervisor.core.run import Run
from elbowroom.supervisor.core.server import Client

_GO_INSIDE = "  to guard it in full, start elbowroom run inside the sandbox, or after the change of user"


def say_shut_out(run: Run, pid: int, reason: str) -> None:
    """Says once in a run that a process cannot be guarded. Any thread may call it, while the process is there."""
    _say(run, "shut out", pid, f"cannot guard {{}} ({reason}), so it will fail if a disk fills")


def _say(run: Run, key: str, pid: int, sentence: str) -> None:
    program = f"process {pid}"
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        words = [os.path.basename(word) for word in os.fsdecode(file.read()).split("\0")]
        if "elbowroom" in words:  # it has been started inside, as advised
            return
        program = words[0][:40] or program
    run.loop.post(partial(run.say_once, key, sentence.format(program), _GO_INSIDE))


class Sandboxes:
    """Screens the requests of sandboxed processes, on the server's thread."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_other_user(self, pid: int) -> None:
        if self._run.processes.has(pid):
            say_shut_out(self._run, pid, "it runs as another user")

    def screen(self, client: Client, request: Request) -> Request | None:
        """The request as the rest of the supervisor is to see it; None once it has been answered here."""
        if request.type == RequestType.ATTACH:
            self._attach(client, request)
        elif request.type == RequestType.LIFT and request.flags & requests.NO_LINKS:
            if not request.flags & requests.OPTIONAL:
                _say(self._run, "no lift", client.pid, f"{SHM} is too small, and in its sandbox {{}} cannot get more")
            requests.answer(client.connection, requests.FAIL)
        elif request.type in (RequestType.HOLD, RequestType.FAILED) and request.flags & requests.OTHER_PATHS:
            return self._with_our_path(client, request)
        else:
            return request
        return None

    def _attach(self, client: Client, request: Request) -> None:
        from elbowroom.limits.views import View

        run = self._run
        with contextlib.suppress(OSError):
            if run.processes.has(client.pid):
                view = View(client.pid)
                if request.flags & requests.UNCHECKED:
                    say_shut_out(run, client.pid, "its user namespace cannot tell users apart")
                elif not view.has_proc:
                    say_shut_out(run, client.pid, "its sandbox has no /proc")
                else:
                    self._let_in(client, view.is_ours)
                    return
        requests.answer(client.connection, requests.FAIL)

    def _let_in(self, client: Client, has_our_paths: bool) -> None:
        run = self._run
        if not has_our_paths:
            run.has_other_paths = True
            run.shared.lost_events += 1
            limits = "it waits if a disk fills, but it gets no other help and no file is moved or deleted"
            _say(run, "other paths", client.pid, f"{{}} has mounts of its own: {limits}")
        packet = (requests.WELCOME if has_our_paths else requests.HOLDS_ONLY) + b"%d" % client.pid
        fds = [] if run.shared.fd is None else [run.shared.fd]
        try:
            socket.send_fds(client.connection, [packet], fds)
        except ConnectionError:
            say_shut_out(run, client.pid, "elbowroom did not answer it in time")

    def _with_our_path(self, client: Client, request: Request) -> Request | None:
        from elbowroom.limits.views import View

        with contextlib.suppress(OSError):
            if path := View(client.pid).our_path(request.path):
                return request._replace(path=path)
        _say(self._run, "own disk", client.pid, "{} has filled a filesystem that only its sandbox has, and cannot wait")
        requests.answer(client.connection, requests.FAIL if request.type == RequestType.HOLD else requests.NOTED)
        return None
