"""A stopped thread's registers on each machine, and the frames from which native/paging/stubs.c loads them."""

import ctypes
import errno
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence

from elbowroom import libc
from elbowroom.protocol.paging import Call, Port

_GET_SET, _SET_SET = 0x4204, 0x4205
_GENERAL = 1
_WORD = 1 << 64


def _read_set(tid: int, kind: int, size_bytes: int) -> bytes:
    buffer = ctypes.create_string_buffer(size_bytes)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), size_bytes)
    libc.ptrace(_GET_SET, tid, kind, ctypes.addressof(vector))
    return buffer.raw[: vector[1]]


def _write_set(tid: int, kind: int, data: bytes) -> None:
    buffer = ctypes.create_string_buffer(data)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(data))
    libc.ptrace(_SET_SET, tid, kind, ctypes.addressof(vector))


def _pack(words: Sequence[int]) -> bytes:
    return struct.pack(f"={len(words)}Q", *(word % _WORD for word in words))


def _call(number: int, arguments: Sequence[int], result: int) -> Call:
    return Call.from_buffer_copy(_pack([number, *arguments, result]))


class Registers(ABC):
    """What a thread had when it stopped. Changes reach the thread with `restore`.

    `call` is the system call at whose end it stands, and `is_interrupted` whether the kernel will make that call again.
    """

    COUNT: int
    PC: int
    SP: int
    SIGN: int  # the register that carries FINISHING; see native/paging/redo.c
    FRAME: int  # the one in which a stub has its frame
    FRAME_BYTES: int
    SPARED_BYTES = 144  # below the stack pointer: the red zone, and two words for the stub
    CLOSE: int  # that system call's number

    call: Call | None
    is_interrupted: bool

    def __init__(self, tid: int, blocked_in: bytes = b"") -> None:
        self.tid = tid
        data = _read_set(tid, _GENERAL, 8 * self.COUNT)
        if len(data) != 8 * self.COUNT:
            raise OSError(errno.ENOEXEC, "a 32-bit program")
        self.words: list[int] = list(struct.unpack(f"={self.COUNT}Q", data))
        self._find_call(blocked_in)

    @property
    def pc(self) -> int:
        return self.words[self.PC]

    @property
    def sp(self) -> int:
        return self.words[self.SP]

    def needs_frame_of(self, port: Port) -> bool:
        """Whether the thread is still on its way back from a move that ended early."""
        return port.detour <= self.pc < port.stubs_end and port.frames <= self.words[self.FRAME] < port.scratch_end

    def restore(self) -> None:
        _write_set(self.tid, _GENERAL, _pack(self.words))

    @abstractmethod
    def _find_call(self, blocked_in: bytes) -> None: ...

    @abstractmethod
    def thread_pointer(self) -> int: ...

    @abstractmethod
    def restart_call(self) -> None:
        """Has the call made again, unless a signal's handler runs first."""

    @abstractmethod
    def end_call(self, result: int) -> None: ...

    @abstractmethod
    def frame(self, mask: int, free_stack: int) -> bytes:
        """What the stubs need to resume the thread. The stack below `free_stack` is theirs to use."""

    @abstractmethod
    def jump(self, pc: int, sp: int, frame: int, function: int) -> None:
        """Points the thread at a stub, and leaves this object as it is."""

    def save_vectors(self) -> None:  # noqa: B027
        """Saves the vector registers.

        Called before the thread runs a detour, on a machine whose stub does not save these registers.
        """

    def restore_vectors(self) -> None:  # noqa: B027
        """The reverse of `save_vectors`."""


class _X86(Registers):
    """The registers of a stopped thread on x86-64."""

    COUNT, PC, SP, SIGN, FRAME, FRAME_BYTES = 27, 16, 19, 3, 5, 256
    CLOSE = 3
    _RBX, _R11, _R10, _R9, _R8, _RAX, _RCX, _RDX, _RSI, _RDI, _NUMBER = range(5, 16)
    _FLAGS, _FS_BASE = 18, 21
    # The kernel's own errors, by which it knows to restart a call on its way out of the stop.
    _UNLESS_HANDLED, _BY_RESTART_SYSCALL, _RESTARTS = -514, -516, (-512, -513, -514, -516)
    _RESTART_SYSCALL = 219

    def _find_call(self, blocked_in: bytes) -> None:
        words = self.words
        arguments = [words[at] for at in (self._RDI, self._RSI, self._RDX, self._R10, self._R8, self._R9)]
        call = _call(words[self._NUMBER], arguments, words[self._RAX])
        self.call = call if call.number >= 0 else None
        self.is_interrupted = call.number >= 0 and call.result in self._RESTARTS

    def thread_pointer(self) -> int:
        return self.words[self._FS_BASE]

    def restart_call(self) -> None:
        self.words[self._RAX] = self._UNLESS_HANDLED
        self._find_call(b"")

    def end_call(self, result: int) -> None:
        self.words[self._RAX] = result
        self._find_call(b"")

    def frame(self, mask: int, free_stack: int) -> bytes:
        words, call = self.words, self.call or Call()
        pc, rax = self.pc, words[self._RAX]
        if self.is_interrupted:
            pc -= 2
            rax = self._RESTART_SYSCALL if call.result == self._BY_RESTART_SYSCALL else call.number
        popped = (self._RDI, self._RSI, self._RDX, self._R10, self._R8, self._R9, self._RCX, self._R11, self._RBX)
        last = [self.sp - self.SPARED_BYTES, words[self._FLAGS], pc]
        return _pack([call.number, *call.arguments, rax, free_stack, mask, rax, *(words[at] for at in popped), *last])

    def jump(self, pc: int, sp: int, frame: int, function: int) -> None:
        words = self.words.copy()
        words[self.PC], words[self.SP], words[self._RBX], words[self._RAX] = pc, sp, frame, function
        words[self._NUMBER] = -1
        _write_set(self.tid, _GENERAL, _pack(words))


class _Arm(Registers):
    """Here the kernel prepares a restart before the stop, and forgets the call. `blocked_in` tells what it was."""

    COUNT, PC, SP, SIGN, FRAME, FRAME_BYTES = 34, 32, 31, 20, 19, 4096
    CLOSE = 57
    _STATE, _BRANCH_TYPE = 33, 0xC00
    _FLOATS, _THREAD_POINTER, _SVE = 2, 0x401, 0x405
    _FLOATS_RECORD, _SVE_RECORD = 0x46508001, 0x53564501

    def _find_call(self, blocked_in: bytes) -> None:
        self.call, self.is_interrupted = None, False
        fields = blocked_in.split()
        if len(fields) != 9:
            return
        number, *arguments, sp, pc = (int(field, 0) for field in fields)
        if [number, sp, *arguments[1:]] == [self.words[8], self.sp, *self.words[1:6]] and self.pc in (pc, pc - 4):
            self.is_interrupted = self.pc != pc
            self.call = _call(number, arguments, 0 if self.is_interrupted else self.words[0])

    def thread_pointer(self) -> int:
        return int.from_bytes(_read_set(self.tid, self._THREAD_POINTER, 8), "little")

    def restart_call(self) -> None:
        assert self.call and not self.is_interrupted
        self.words[0], self.is_interrupted = self.call.arguments[0], True
        self.words[self.PC] -= 4

    def end_call(self, result: int) -> None:
        assert self.call
        self.words[self.PC] += 4 * self.is_interrupted
        self.words[0] = self.call.result = result
        self.is_interrupted = False

    def _read_sve(self) -> bytes:
        """Empty unless the thread has more in its vector registers than the plain 128 bits."""
        try:
            size_bytes, _, _, _, is_live = struct.unpack_from("=IIHHH", _read_set(self.tid, self._SVE, 16))
        except OSError:
            return b""
        return _read_set(self.tid, self._SVE, size_bytes) if is_live & 1 else b""

    def frame(self, mask: int, free_stack: int) -> bytes:
        call = self.call or Call()
        floats = _read_set(self.tid, self._FLOATS, 528)
        records = struct.pack("=II", self._FLOATS_RECORD, 528) + floats[512:520] + floats[:512]
        if sve := self._read_sve():
            (length,) = struct.unpack_from("=H", sve, 8)
            vectors = sve[16 : 16 + 32 * length + 17 * length // 8]
            vectors += bytes(-len(vectors) % 16)
            records += struct.pack("=IIH6x", self._SVE_RECORD, 16 + len(vectors), length) + vectors
        # Flags that sigaltstack refuses leave the thread's signal stack as it is.
        context = struct.pack("=16xQi4xQQ136x", 0, 0x7F, 0, mask) + _pack(self.words) + bytes(8)
        return _pack([call.number, *call.arguments, self.words[0]]) + bytes(128) + context + records + bytes(16)

    def jump(self, pc: int, sp: int, frame: int, function: int) -> None:
        words = self.words.copy()
        words[self.PC], words[self.SP], words[self.FRAME], words[16] = pc, sp, frame, function
        words[self._STATE] &= ~self._BRANCH_TYPE
        _write_set(self.tid, _GENERAL, _pack(words))

    def save_vectors(self) -> None:
        sve = self._read_sve()
        self._vectors = (self._SVE, sve) if sve else (self._FLOATS, _read_set(self.tid, self._FLOATS, 528))

    def restore_vectors(self) -> None:
        _write_set(self.tid, *self._vectors)


RESTARTS_EXACTLY = os.uname().machine == "x86_64"  # whether a signal that comes in a stop still interrupts the call
NativeRegisters: type[_X86] | type[_Arm] = _X86 if RESTARTS_EXACTLY else _Arm
