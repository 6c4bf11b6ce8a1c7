"""A caching allocator that makes the calls that torch's was recorded to make: try, free the cache, try again, throw."""

import contextlib
import os
import threading
from ctypes import CDLL, byref, c_uint64
from types import SimpleNamespace

PAGE = 20 << 20
IS_EXPANDABLE = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")

driver, calls, operators = CDLL("libcuda.so.1"), CDLL("libc10_cuda.so"), CDLL("libtorch_cuda.so")
observers = []
_queued, _segments, _streams, _lock = [], [], [0], threading.RLock()
_counts = {"peak": 0, "allocated": 0, "errors": 0}
_lazy_call = _queued.append
if IS_EXPANDABLE:
    calls.fill_table()


class OutOfMemoryError(RuntimeError):
    pass


class CUDAGraph:
    def capture_begin(self):
        pass

    def capture_end(self):
        pass


def _try_block(size):
    address = c_uint64()
    if calls.call_malloc(byref(address), c_uint64(size)):
        driver.cudaGetLastError()
        return None
    assert not driver.cudaGetLastError(), "the next kernel would be blamed"
    return address.value, []


def _try_pages(size):
    address, handles = c_uint64(), []
    for _ in range(size // PAGE):
        handles.append(c_uint64())
        if calls.call_create(byref(handles[-1]), c_uint64(PAGE)):
            assert not any(calls.call_release(handle) for handle in handles[:-1])
            return None
    driver.cuMemAddressReserve(byref(address), c_uint64(size))
    for number, handle in enumerate(handles):
        assert not calls.call_map(c_uint64(address.value + number * PAGE), c_uint64(PAGE), handle)
    assert not driver.cuMemSetAccess(address, c_uint64(size))
    return address.value, handles


def _new_segment(size):
    attempt = _try_pages if IS_EXPANDABLE else _try_block
    made = attempt(size) or empty_cache() or attempt(size)
    if made:
        _segments.append(SimpleNamespace(address=made[0], handles=made[1], size=size, stream=_streams[-1]))
    return made and _segments[-1]


def allocate(size):
    while _queued:
        _queued.pop()()
    calls.call_get_device()
    with _lock:
        cached = (each for each in _segments if (each.is_used, each.size, each.stream) == (False, size, _streams[-1]))
        if segment := next(cached, None) or _new_segment(size):
            segment.is_used = True
            _counts.update(peak=max(_counts["peak"], memory_allocated()), allocated=_counts["allocated"] + size)
            return segment
    _counts["errors"] += 1
    for observer in observers:
        observer(0, size, *mem_get_info()[::-1])
    raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU 0")


def empty_cache():
    with _lock:
        for segment in [each for each in _segments if not each.is_used]:
            _segments.remove(segment)
            for number, handle in enumerate(segment.handles):
                assert not calls.call_unmap(c_uint64(segment.address + number * PAGE), c_uint64(PAGE))
                assert not calls.call_release(handle)
            assert segment.handles or not calls.call_free(c_uint64(segment.address))


def mem_get_info():
    free, total = c_uint64(), c_uint64()
    driver.cuMemGetInfo_v2(byref(free), byref(total))
    return free.value, total.value


def memory_allocated(device=0):
    with _lock:
        return sum(segment.size for segment in _segments if segment.is_used)


def memory_stats_as_nested_dict(device):
    return {
        "allocated_bytes": {"all": {"current": memory_allocated(), **_counts}},
        "reserved_bytes": {"all": {"current": sum(segment.size for segment in _segments)}},
        "num_ooms": _counts["errors"],
    }


def memory_snapshot():
    with _lock:
        return [
            {
                "address": each.address,
                "total_size": each.size,
                "stream": each.stream,
                "blocks": [{"size": each.size, "state": "active_allocated" if each.is_used else "inactive"}],
            }
            for each in _segments
        ]


@contextlib.contextmanager
def stream(chosen):
    _streams.append(chosen.cuda_stream)
    yield
    _streams.pop()


def ExternalStream(handle, device):
    return SimpleNamespace(cuda_stream=handle)


def get_device_properties(device):
    return SimpleNamespace(total_memory=mem_get_info()[1])


def get_allocator_backend():
    return "native"


def device_count():
    return 1


def synchronize(device=0):
    pass


current_stream = synchronize
device = contextlib.nullcontext
