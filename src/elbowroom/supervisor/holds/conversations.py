"""The server thread's end of each held call's connection. It only routes; `Holds` decides."""

from elbowroom.protocol import requests
from elbowroom.protocol.requests import Request, RequestType
from elbowroom.supervisor.core.held_call import HeldCall
from elbowroom.supervisor.core.loop import Loop
from elbowroom.supervisor.core.server import Client
from elbowroom.supervisor.holds.holds import Holds


class Conversations:
    """Keeps the held call of each connection, and passes its requests to the service thread."""

    def __init__(self, loop: Loop, holds: Holds) -> None:
        self._loop = loop
        self._holds = holds
        self._calls: dict[Client, HeldCall] = {}

    def take(self, client: Client, request: Request) -> bool:
        """False for a request that is not about a hold."""
        if request.type == RequestType.HOLD:
            call = self._calls[client] = HeldCall(client, request, self._remedy_finished)
            self._loop.post(lambda: self._holds.begin(client, call))
        elif request.type in (RequestType.DONE, RequestType.REFUSED) and client in self._calls:
            self._calls[client].replies.put(request.type == RequestType.DONE)
        elif request.type == RequestType.RESUMED:
            self.end(client, resumed=True)
        elif request.type == RequestType.FAILED:
            self._loop.post(lambda: self._note_failure(client, request))
            self.end(client, resumed=False)
        else:
            return False
        return True

    def end(self, client: Client, *, resumed: bool) -> None:
        if call := self._calls.pop(client, None):
            call.has_left = True
            self._loop.post(lambda: self._holds.end(client, resumed=resumed))

    def _remedy_finished(self, call: HeldCall, freed_room: bool) -> None:
        self._loop.post(lambda: self._holds.remedy_finished(call, freed_room))

    def _note_failure(self, client: Client, request: Request) -> None:
        try:
            self._holds.failed(client, request)
        finally:  # queued behind the parts' look at the new record, for which the process has to be still waiting
            self._loop.post(lambda: requests.answer(client.connection, requests.NOTED))
