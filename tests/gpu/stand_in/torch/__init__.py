"""Stands in for PyTorch on CUDA, as far as the GPU rescue sees it. A tensor is a segment, with a mark in each 2 MiB."""

import ctypes
from types import SimpleNamespace

from . import cuda, optim

__all__ = ["cuda", "optim"]

strided = "strided"
version = SimpleNamespace(hip=None)
backends = SimpleNamespace(cudnn=SimpleNamespace(benchmark=False))
distributed = SimpleNamespace(is_available=lambda: False)
_C = SimpleNamespace(_cuda_attach_out_of_memory_observer=cuda.observers.append)


def _disable_dynamo(function):
    return function


class Tensor:
    layout, is_cuda, device, grad, _segment = strided, True, SimpleNamespace(index=0), None, None

    def __init__(self, mib, mark=0):
        self.nbytes = mib << 20
        self._segment = cuda.allocate(self.nbytes)
        self._fill([mark] * (mib // 2))

    def __del__(self):
        if self._segment:
            self._segment.is_used = False

    def _addresses(self):
        return range(self.data_ptr(), self.data_ptr() + self.nbytes, 2 << 20)

    def _fill(self, marks):
        for address, mark in zip(self._addresses(), marks, strict=True):
            ctypes.c_int64.from_address(address).value = mark

    def marks(self):
        return [ctypes.c_int64.from_address(address).value for address in self._addresses()]

    def host_mib(self):
        return sum(2 * cuda.driver.is_on_host(ctypes.c_uint64(address)) for address in self._addresses())

    def data_ptr(self):
        return self._segment.address

    def record_stream(self, stream):
        pass

    def untyped_storage(self):
        return SimpleNamespace(data_ptr=self.data_ptr, nbytes=lambda: self.nbytes, resize_=self._resize)

    def _resize(self, size):
        marks, old, self._segment = self.marks(), self._segment, cuda.allocate(size)
        self._fill(marks)
        old.is_used = False


nn = SimpleNamespace(Parameter=Tensor)


def convolve(workspace_mib):
    """Whether cuDNN's first choice of plan got its workspace."""
    cuda.operators.describe_convolution()
    try:
        return bool(Tensor(workspace_mib))
    except cuda.OutOfMemoryError:
        return False
    finally:
        cuda.operators.execute_plan()
