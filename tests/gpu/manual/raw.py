"""Kernels and arrays made with the driver alone. Importing this does not import PyTorch."""

import ctypes
import functools

import numpy as np
from cuda.bindings import driver, nvrtc

from graphreplay.driver import devices
from graphreplay.driver.api import call

SOURCE = b"""
extern "C" __global__ void scale(float* out, const float* in, float gain) { out[threadIdx.x] = in[threadIdx.x] * gain; }
extern "C" __global__ void cluster_size(float* out, const float* in, float gain) {
#if __CUDA_ARCH__ >= 900
    unsigned size;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
    out[threadIdx.x] = size;
#endif
}
extern "C" __global__ void slow_copy(float* out, const float* in, float cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
    out[threadIdx.x] = in[threadIdx.x];
}
"""


def compiled(architecture):
    _, program = nvrtc.nvrtcCreateProgram(SOURCE, b"raw.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{architecture}".encode()])
    assert not status, status
    image = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, image)
    return image


@functools.cache
def kernels():
    devices.ensure_context(0)
    names = [f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR")]
    version = "".join(str(call("cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, name), 0)) for name in names)
    module = call("cuModuleLoadData", compiled(version))
    return {name: call("cuModuleGetFunction", module, name.encode()) for name in ("scale", "cluster_size", "slow_copy")}


def launch(name, out, source, number, stream, cluster=None):
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = 4 if cluster else 1, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = int(np.prod(out.shape)), 1, 1
    config.hStream = stream
    if cluster:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = cluster, 1, 1
        config.attrs, config.numAttrs = [attribute], 1
    addresses = [each.__cuda_array_interface__["data"][0] for each in (out, source)]
    arguments = (*addresses, float(number)), (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_float)
    call("cuLaunchKernelEx", config, kernels()[name], arguments, 0)


class Array:
    """A device copy of a NumPy array's memory. `view` picks a part of it, as it would of the original."""

    def __init__(self, values, view=lambda values: values):
        kernels()
        self._host = np.array(values, np.float32)
        self._address, self._view = int(call("cuMemAlloc", max(self._host.nbytes, 1))), view
        self.write(self._host)
        part = view(self._host)
        self.shape = part.shape
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": part.shape,
            "strides": part.strides,
            "typestr": "<f4",
            "data": (self._address + part.ctypes.data - self._host.ctypes.data, False),
        }

    def write(self, values):
        self._host[...] = values
        call("cuMemcpyHtoD", self._address, self._host.ctypes.data, self._host.nbytes)
        call("cuCtxSynchronize")

    def tolist(self):
        call("cuCtxSynchronize")
        call("cuMemcpyDtoH", self._host.ctypes.data, self._address, self._host.nbytes)
        return self._view(self._host).tolist()


class Stream:
    """Some other library's stream."""

    def __init__(self, blocking=False):
        kernels()
        self.handle = int(call("cuStreamCreate", 0 if blocking else 1))

    def __cuda_stream__(self):
        return 0, self.handle
