"""The native side of the GPU rescue: native/gpu/."""

import ctypes
import mmap
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

PATH = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "_native", "libelbowroom-gpu.so")
BOARD_WORDS = 512  # the first is the host RAM that the job may have; each other is what one process has
REFUSALS = (None, "off", "workspace", "over-share", "driver")
_STATE = "may_rescue is_benchmarking is_short peak_host_bytes refusal rescues device host_bytes refused_workspaces"


class State(ctypes.Structure):
    """`struct gpu_state` of native/gpu/state.h."""

    _fields_ = [(name, ctypes.c_int64) for name in (*_STATE.split(), "cannot_move")]


class Library:
    """Raises OSError or ValueError where it cannot be attached."""

    def __init__(self, board_path: str, slot: int) -> None:
        with open(board_path, "r+b") as file:
            self._board = (ctypes.c_int64 * BOARD_WORDS).from_buffer(mmap.mmap(file.fileno(), 0))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._board))  # the hooks outlive the interpreter's clean-up
        self._native = ctypes.PyDLL(PATH)  # keeps the GIL, so that no Python thread starts GPU work during a move
        self._native.elbowroom_gpu_attach.restype = ctypes.POINTER(State)
        self._native.elbowroom_gpu_arrange.restype = ctypes.c_uint64
        self._native.elbowroom_gpu_free_bytes.restype = ctypes.c_uint64
        self._native.elbowroom_gpu_new_stream.restype = ctypes.c_void_p
        self.state = self._native.elbowroom_gpu_attach(self._board, slot).contents

    def arrange(self, cold: "Sequence[tuple[int, int]]") -> int:
        """Moves the `cold` ranges to the host, and all else to the card. Returns the cold bytes now on the host."""
        words = (ctypes.c_uint64 * (2 * len(cold)))(*[edge for pair in cold for edge in pair])
        return int(self._native.elbowroom_gpu_arrange(words, ctypes.c_uint64(len(cold))))

    def free_bytes(self, device: int) -> int:
        return int(self._native.elbowroom_gpu_free_bytes(device))

    def new_stream(self, device: int) -> int:
        return int(self._native.elbowroom_gpu_new_stream(device))


def uuid_of(device: int) -> "str | None":
    """The card's UUID in hexadecimal digits. NVML numbers the cards in its own way, but knows this."""
    uuid = ctypes.create_string_buffer(16)
    try:
        return None if ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuDeviceGetUuid(uuid, device) else uuid.raw.hex()
    except OSError:
        return None
