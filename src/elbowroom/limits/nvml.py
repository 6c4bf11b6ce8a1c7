"""How full each NVIDIA card is, and who uses it. NVML makes no CUDA context, so asking takes nothing from a card."""

import ctypes
from dataclasses import dataclass
from functools import cache

_MOST_PROCESSES = 1024
_UNKNOWN_BYTES = (1 << 64) - 1


@dataclass(frozen=True)
class Card:
    """One GPU, and its memory at one moment."""

    index: int  # as nvidia-smi numbers it
    uuid: str  # hexadecimal digits
    name: str
    total_bytes: int  # without what the driver keeps for itself
    used_bytes: int
    users: dict[int, int]  # bytes by process id, which in a container may be the host's


class _Memory(ctypes.Structure):
    """nvmlMemory_v2_t."""

    _fields_ = (("version", ctypes.c_uint), *((name, ctypes.c_uint64) for name in ("all", "kept", "free", "used")))


class _Process(ctypes.Structure):
    """nvmlProcessInfo_t."""

    _fields_ = (("pid", ctypes.c_uint), ("used", ctypes.c_uint64), ("instances", ctypes.c_uint * 2))


@cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    is_recent = hasattr(library, "nvmlDeviceGetMemoryInfo_v2")  # driver 510
    return library if is_recent and library.nvmlInit_v2() == 0 else None


def read_cards() -> list[Card]:
    """Empty without NVIDIA's driver. The first call can take seconds, and any can hang with a card."""
    library, count = _library(), ctypes.c_uint()
    if not library or library.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return []
    cards = (_read_card(library, index) for index in range(count.value))
    return [card for card in cards if card]


def _read_card(library: ctypes.CDLL, index: int) -> Card | None:
    handle, memory = ctypes.c_void_p(), _Memory(version=ctypes.sizeof(_Memory) | 2 << 24)
    if library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
        return None
    if library.nvmlDeviceGetMemoryInfo_v2(handle, ctypes.byref(memory)) or not memory.all:
        return None
    name, uuid = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    library.nvmlDeviceGetName(handle, name, len(name))
    library.nvmlDeviceGetUUID(handle, uuid, len(uuid))
    processes, count = (_Process * _MOST_PROCESSES)(), ctypes.c_uint(_MOST_PROCESSES)
    if library.nvmlDeviceGetComputeRunningProcesses_v3(handle, ctypes.byref(count), processes):
        count.value = 0
    users = {each.pid: each.used for each in processes[: count.value] if each.used != _UNKNOWN_BYTES}
    digits = uuid.value.decode().removeprefix("GPU-").replace("-", "")
    return Card(index, digits, name.value.decode(errors="replace"), memory.used + memory.free, memory.used, users)
