"""Quotas on NFS, from the rpc.rquotad of the mount's own server. This is what the `quota` command asks too."""

import os
import socket
import struct
import time

from elbowroom.limits.mounts import Mount
from elbowroom.limits.quota_usage import Allowance, QuotaUnanswered, QuotaUnknown, Usage, group_of_new_files

PORTMAPPER_PORT = 111

_PORTMAPPER, _GET_PORT = (100000, 2), 3  # RFC 1833
_RQUOTA, _GET_QUOTA = 100011, 1  # rquota.x; version 1 knows only users
_USER, _GROUP = 0, 1
_OK, _NOT_ALLOWED = 1, 3
_AUTH_UNIX, _MOST_GROUPS = 1, 16
_LAST_FRAGMENT = 1 << 31
_RESEND_S = 0.25
_MOST_REPLY_BYTES = 2048


class _Refused(Exception):
    """The server answered, but not with a result."""


def nfs_usage(folder: str, mount: Mount, deadline: float) -> list[Usage]:
    options = dict(option.partition("=")[::2] for option in mount.options.split(","))
    if not (address := options.get("addr")):
        raise QuotaUnknown("the mount does not show its server's address")
    group = group_of_new_files(folder)
    problem = QuotaUnknown("the NFS server does not run rpc.rquotad")
    # Appliances tend to offer only UDP, and firewalls to pass only TCP. Each gets half of the time.
    for kind, share in ((socket.SOCK_DGRAM, 0.5), (socket.SOCK_STREAM, 1.0)):
        now = time.monotonic()
        try:
            if usages := _Server(address, kind, group, now + (deadline - now) * share).usages(_export_names(mount)):
                return usages
        except TimeoutError:
            problem = QuotaUnanswered("the NFS server did not answer about quotas in time")
        except (struct.error, _Refused):
            problem = QuotaUnknown("the NFS server would not tell its quotas")
        except OSError:
            continue
    raise problem


def _export_names(mount: Mount) -> list[str]:
    """Linux takes a name without the leading slash to lie under its NFSv4 root."""
    path = mount.source.partition(":/")[2]
    return [path, f"/{path}"] if mount.fstype == "nfs4" else [f"/{path}"]


class _Server:
    """An NFS server's RPC services, over one transport."""

    def __init__(self, address: str, kind: socket.SocketKind, group: int, deadline: float) -> None:
        self._address, self._kind, self._group, self._deadline = address, kind, group, deadline

    def usages(self, names: list[str]) -> list[Usage]:
        """Empty when it has no such service over this transport."""
        for version in (2, 1):
            protocol = socket.IPPROTO_UDP if self._kind == socket.SOCK_DGRAM else socket.IPPROTO_TCP
            answer = self._call(PORTMAPPER_PORT, *_PORTMAPPER, _GET_PORT, _numbers(_RQUOTA, version, protocol, 0))
            (port,) = struct.unpack_from(">I", answer)
            try:
                if 0 < port < 1 << 16:
                    return self._usages_at(port, version, names)
            except _Refused:  # a portmapper gives the port of any version, if it lacks the one that was asked for
                if version == 1:
                    raise
        return []

    def _usages_at(self, port: int, version: int, names: list[str]) -> list[Usage]:
        owners = [(_USER, os.geteuid()), (_GROUP, self._group)] if version == 2 else [(os.geteuid(),)]
        statuses = set()
        for name in names:
            questions = (_opaque(os.fsencode(name)) + _numbers(*owner) for owner in owners)
            answers = [self._call(port, _RQUOTA, version, _GET_QUOTA, question) for question in questions]
            if usages := [_usage(answer) for answer in answers if answer.startswith(_numbers(_OK))]:
                return usages
            statuses |= {answer[:4] for answer in answers}
        if _numbers(_NOT_ALLOWED) in statuses:
            raise QuotaUnknown("the NFS server would not tell its quotas")
        # It answers the same for an export that it cannot find, and for ZFS, whose quotas it cannot read.
        raise QuotaUnknown("the NFS server reports none, but some servers hide theirs")

    def _call(self, port: int, program: int, version: int, procedure: int, arguments: bytes) -> bytes:
        """The result of one remote procedure call (RFC 5531)."""
        groups = list(dict.fromkeys([self._group, *os.getgroups()]))[:_MOST_GROUPS]
        who = _numbers(0) + _opaque(b"") + _numbers(os.geteuid(), os.getegid(), len(groups), *groups)
        call_id = os.urandom(4)
        header = call_id + _numbers(0, 2, program, version, procedure, _AUTH_UNIX) + _opaque(who) + _numbers(0, 0)
        with socket.socket(socket.AF_INET6 if ":" in self._address else socket.AF_INET, self._kind) as connection:
            connection.settimeout(self._left_s())
            connection.connect((self._address, port))
            exchange = self._by_datagram if self._kind == socket.SOCK_DGRAM else self._by_stream
            reply = exchange(connection, header + arguments)
        is_denied, _, verifier_bytes = struct.unpack_from(">3I", reply, 8)
        result = reply[20 + verifier_bytes + -verifier_bytes % 4 :]
        if not reply.startswith(call_id) or is_denied or not result.startswith(_numbers(0)):
            raise _Refused
        return result[4:]

    def _by_datagram(self, connection: socket.socket, call: bytes) -> bytes:
        while True:
            connection.settimeout(min(_RESEND_S, self._left_s()))
            connection.send(call)
            try:
                return connection.recv(_MOST_REPLY_BYTES)
            except TimeoutError:
                continue

    def _by_stream(self, connection: socket.socket, call: bytes) -> bytes:
        connection.sendall(_numbers(_LAST_FRAGMENT | len(call)) + call)
        reply = b""
        while len(reply) < 4 or len(reply) - 4 < int.from_bytes(reply[:4], "big") & ~_LAST_FRAGMENT:
            connection.settimeout(self._left_s())
            if len(reply) > _MOST_REPLY_BYTES or not (more := connection.recv(_MOST_REPLY_BYTES)):
                raise _Refused
            reply += more
        return reply[4:]

    def _left_s(self) -> float:
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left_s


def _usage(answer: bytes) -> Usage:
    unit, _, hard, soft, used, hard_files, soft_files, files, grace_s, files_grace_s = struct.unpack_from(
        ">8I2i", answer, 4
    )
    # The seconds of grace that are left are 0 under the soft limit, and 0 or negative once they have run out.
    return (
        Allowance(used * unit, soft * unit, hard * unit, used > soft and grace_s <= 0),
        Allowance(files, soft_files, hard_files, files > soft_files and files_grace_s <= 0),
    )


def _numbers(*values: int) -> bytes:
    return struct.pack(f">{len(values)}I", *values)


def _opaque(data: bytes) -> bytes:
    return _numbers(len(data)) + data + bytes(-len(data) % 4)
