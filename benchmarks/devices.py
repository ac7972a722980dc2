"""What the measurements need from a device. The CPU stands in for the GPU in a smoke run."""

import gc
import platform
import subprocess

import torch


class Cuda:
    graphreplay_backend = "cuda"
    compiler = "inductor"
    profiler_activity, event_type = torch.profiler.ProfilerActivity.CUDA, torch.autograd.DeviceType.CUDA
    synchronize = staticmethod(torch.cuda.synchronize)

    def describe(self):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        try:
            driver = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout.strip()
        except (OSError, subprocess.SubprocessError):
            driver = "unknown"
        return {"card": torch.cuda.get_device_name(), "driver": driver, "cuda": torch.version.cuda}

    def reserved_mib(self):
        return torch.cuda.memory_reserved() / 2**20

    def empty_cache(self):
        torch.cuda.empty_cache()

    def start_clean(self):
        """Free what earlier peers left. This ruins any live graph that holds a cuBLAS workspace's address."""
        gc.collect()
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    def is_healthy(self):
        """A failed capture can leave the stream switched or the generator stuck, and a bad kernel ends the context."""
        try:
            torch.rand(1, device="cuda")
            torch.cuda.synchronize()
        except RuntimeError:
            return False
        return torch.cuda.current_stream() == torch.cuda.default_stream()


class Cpu:
    graphreplay_backend = "rehearsal"
    # Rehearsal records PyTorch's ops, and Inductor's CPU kernels are none.
    compiler = "aot_eager"
    profiler_activity, event_type = torch.profiler.ProfilerActivity.CPU, torch.autograd.DeviceType.CPU

    def synchronize(self):
        pass

    def describe(self):
        return {"card": f"CPU ({platform.machine()})", "driver": None, "cuda": None}

    def reserved_mib(self):
        return 0.0

    def empty_cache(self):
        pass

    def start_clean(self):
        gc.collect()

    def is_healthy(self):
        return True


DEVICES = {"cuda": Cuda(), "cpu": Cpu()}
