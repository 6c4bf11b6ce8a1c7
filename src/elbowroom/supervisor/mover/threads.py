"""One traced thread of the job: waiting for it to stop, and letting it go on as if it never had."""

import contextlib
import ctypes
import errno
import os
import signal
import struct
import time
from collections.abc import Callable

from elbowroom import libc
from elbowroom.limits.procfs import START_OF_STACK, STATE, stat_fields, status_fields
from elbowroom.protocol.paging import FINISHING, Port, Seized
from elbowroom.supervisor.mover import timeouts
from elbowroom.supervisor.mover.memory import ProcessMemory
from elbowroom.supervisor.mover.registers import RESTARTS_EXACTLY, NativeRegisters, Registers

_CONTINUE, _DETACH, _TO_NEXT_CALL, _INTERRUPT = 7, 17, 24, 0x4207
_GET_MASK, _SET_MASK, _GET_RSEQ = 0x420A, 0x420B, 0x420F
_ANY_THREAD = 0x40000000
_AT_A_CALL = signal.SIGTRAP | 0x80
_ALL_SIGNALS = (1 << 64) - 1
_DEEPEST_STACK_BYTES = 1 << 28


def _signal_in(status: int) -> int:
    """The signal that a stop holds back, if it is no stop of the tracer's own making."""
    return 0 if status >> 8 or status == _AT_A_CALL else status


class Thread:
    """Only for the thread that seized it. Methods raise OSError once it has been killed."""

    def __init__(self, seized: Seized) -> None:
        self.tid = seized.tid
        self.is_stopped = False
        self.is_gone = False
        self.is_at_stub = False  # it has to find its own way back, so its registers are not to be touched
        self.registers: Registers
        self._blocked_in = seized.call
        self._mask = 0
        self._may_miss_signal = False

    def poll(self) -> bool:
        """Whether it has stopped or ended. A call that the stop made fail is set to be made again."""
        if not (self.is_stopped or self.is_gone) and self._has_stopped():
            try:
                self.registers = NativeRegisters(self.tid, self._blocked_in)
                self._mend_call()
                self.is_stopped = True
            except OSError:
                self.is_gone = True
        return self.is_stopped or self.is_gone

    def notice_if_zombie(self) -> None:
        """Notes that the thread has ended. A main thread that ends before the others is not reported."""
        fields = stat_fields(self.tid)
        self.is_gone |= not fields or fields[STATE] in (b"Z", b"X")

    def _next_stop(self) -> int | None:
        """The thread's next stop, if there is one.

        The stop is left unclaimed, so a signal that it holds is still delivered if the mover dies.
        """
        try:
            change = os.waitid(os.P_PID, self.tid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | _ANY_THREAD)
            if not change or change.si_code in (os.CLD_TRAPPED, os.CLD_STOPPED):
                return change.si_status if change else None
            os.waitid(os.P_PID, self.tid, os.WEXITED | os.WNOHANG | _ANY_THREAD)  # hands it on to its parent
        except ChildProcessError:
            pass
        self.is_gone = True
        return None

    def _has_stopped(self) -> bool:
        """Takes in a stop, and says whether it is the wanted one.

        A signal that came first is delivered, and the thread then stops at the start of its handler.
        """
        status = self._next_stop()
        if status is None or status >> 8:
            return status is not None
        self._blocked_in = b""
        with contextlib.suppress(ProcessLookupError):
            libc.ptrace(_INTERRUPT, self.tid)
            libc.ptrace(_CONTINUE, self.tid, 0, _signal_in(status))
        return False

    def _mend_call(self) -> None:
        """Restarts a call that the stop made fail.

        Most calls restart by themselves. Those that can time out, such as epoll_wait, fail with EINTR instead.
        """
        registers, call = self.registers, self.registers.call
        if not call or registers.is_interrupted or call.result != -errno.EINTR or call.number == registers.CLOSE:
            return
        result = timeouts.result_if_over(self.tid, registers.sp, call)
        if result is not None:
            registers.end_call(result)
        else:
            registers.restart_call()
            self._may_miss_signal = not RESTARTS_EXACTLY
        registers.restore()

    def rseq_address(self) -> int:
        """Where the kernel tells the thread its CPU; 0 if it does not."""
        answer = ctypes.create_string_buffer(24)
        with contextlib.suppress(OSError):
            libc.ptrace(_GET_RSEQ, self.tid, len(answer), ctypes.addressof(answer))
        return int.from_bytes(answer.raw[:8], "little")

    def _leave_rseq_section(self, memory: ProcessMemory) -> None:
        """Takes the thread out of a restartable sequence.

        The kernel restarts such a section when it is interrupted, but would not see that from a stub.
        """
        address = self.rseq_address()
        section = int.from_bytes(memory.read(address + 8, 8), "little") if address else 0
        if section:
            start, length, abort = struct.unpack("=8xQQQ", memory.read(section, 32))
            if start <= self.registers.pc < start + length:
                self.registers.words[self.registers.PC] = abort

    def _read_mask(self) -> int:
        mask = ctypes.c_uint64()
        libc.ptrace(_GET_MASK, self.tid, 8, ctypes.addressof(mask))
        return mask.value

    def _write_mask(self, bits: int) -> None:
        mask = ctypes.c_uint64(bits)
        libc.ptrace(_SET_MASK, self.tid, 8, ctypes.addressof(mask))

    def take_over(self, memory: ProcessMemory, port: Port, slot: int, function: int = 0) -> None:
        """Points it at the stub that waits, or with `function` at the one that calls that first. Signals wait too.

        In this order, it can go on by itself after any step."""
        registers = self.registers
        self._leave_rseq_section(memory)
        self._mask = self._read_mask()
        free_stack = registers.sp - registers.SPARED_BYTES
        frame, address = registers.frame(self._mask, free_stack), port.frames + slot * registers.FRAME_BYTES
        if len(frame) > registers.FRAME_BYTES:
            raise OSError(errno.ENOBUFS, "its vector registers are too large")
        memory.write(address, frame)
        if function:
            registers.save_vectors()
            self._may_miss_signal = not RESTARTS_EXACTLY
        self.is_at_stub = True
        registers.jump(
            port.detour if function else port.park, port.stack_top if function else free_stack, address, function
        )
        self._write_mask(_ALL_SIGNALS)

    def give_back(self) -> None:
        """Undoes `take_over`, for a thread that stands at a stub."""
        self._write_mask(self._mask)
        self.registers.restore()
        self.is_at_stub = False

    def run(self) -> None:
        libc.ptrace(_CONTINUE, self.tid)

    def keep_running(self) -> None:
        """Lets a thread that runs a detour go on past any stop. SIGSTOP is the one signal that it still gets."""
        status = self._next_stop()
        if self.is_gone:
            raise ProcessLookupError
        if status is not None:
            libc.ptrace(_CONTINUE, self.tid, 0, _signal_in(status))

    def halt(self, deadline: float) -> None:
        """Stops a thread that runs a detour."""
        libc.ptrace(_INTERRUPT, self.tid)
        self._wait(deadline)

    def run_to(self, pc: int, deadline: float) -> None:
        """Lets a halted thread run until it has made the call that ends at `pc`, and brings its vector registers
        back."""
        status = self._wait(deadline)
        while status != _AT_A_CALL or NativeRegisters(self.tid).pc != pc:
            libc.ptrace(_TO_NEXT_CALL, self.tid, 0, _signal_in(status))
            status = self._wait(deadline)
        libc.ptrace(_INTERRUPT, self.tid)  # out of the call, since in one not every register can be set
        self.run()
        while not self._wait(deadline) >> 8:
            self._has_stopped()
        self.registers.restore_vectors()

    def run_while(self, condition: Callable[[], bool], deadline: float) -> None:
        """Lets it alone run on, from one system call to the next. `poll` tells when it has stopped again."""
        self.is_stopped, self._blocked_in, status = False, b"", _AT_A_CALL
        while condition():
            libc.ptrace(_TO_NEXT_CALL, self.tid, 0, _signal_in(status))
            status = self._wait(deadline)
        libc.ptrace(_INTERRUPT, self.tid)
        libc.ptrace(_CONTINUE, self.tid, 0, _signal_in(status))

    def _wait(self, deadline: float) -> int:
        pause_s = 0.00001
        while (status := self._next_stop()) is None:
            if self.is_gone or time.monotonic() > deadline:
                raise ProcessLookupError if self.is_gone else TimeoutError(errno.ETIMEDOUT, "it did not stop in time")
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.002)
        return status

    def divert(self, memory: ProcessMemory, port: Port, function: int) -> bool:
        """Has it hand its call to a function of the library once it is released, and go on with that one's result.

        False for a thread on a stack that may be too small for that, such as a goroutine's."""
        registers = self.registers
        tops = (registers.thread_pointer(), int(stat_fields(self.tid)[START_OF_STACK]))
        if not any(0 <= top - registers.sp < _DEEPEST_STACK_BYTES for top in tops):
            return False
        mask = self._read_mask()
        address = (registers.sp - registers.SPARED_BYTES - len(registers.frame(mask, 0))) // 16 * 16
        memory.write(address, registers.frame(mask, address))
        self.is_at_stub = True
        registers.jump(port.detour, address, address, function)
        return True

    def finish_short_call(self, memory: ProcessMemory, port: Port) -> None:
        """Completes a call that the stop cut short.

        A stop ends a long transfer early, as a signal does. The library does the rest, unless a signal has come too.
        """
        registers, call = self.registers, self.registers.call
        if not call or registers.is_interrupted or call.result <= 0 or self._has_signal_waiting():
            return
        if registers.words[registers.SIGN] in (FINISHING, FINISHING + 1):
            registers.words[registers.SIGN] = FINISHING + 1
            registers.restore()
        else:
            self.divert(memory, port, port.finish)

    def _has_signal_waiting(self) -> bool:
        status = status_fields(self.tid)
        own, shared, caught = (int(status.get(name, "0"), 16) for name in ("SigPnd", "ShdPnd", "SigCgt"))
        return bool((own | shared) & caught & ~self._read_mask())

    def release(self) -> None:
        """Lets the thread go on. One that never stopped is let go when its tracer ends."""
        if not self.poll() or self.is_gone:
            return
        with contextlib.suppress(OSError):
            may_sleep_on = self._may_miss_signal and self.registers.is_interrupted and not self.is_at_stub
            if may_sleep_on and self._has_signal_waiting():
                self.registers.end_call(-errno.EINTR)
                self.registers.restore()
            timeouts.note_release(self.tid)
            libc.ptrace(_DETACH, self.tid)
