"""The one place that knows which kind of device this is."""

import ctypes
import os
import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor

CPU = torch.device("cpu")
MOST_KERNELS = 160


def pick_device(local_rank: int | None = None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        keep_freed_tensors(up_to_mb=32)  # the most that glibc takes
        # oneDNN keeps a kernel, with its buffers, for each shape: 1,024 of them take 0.4 GB.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, str(MOST_KERNELS))
        return CPU
    if local_rank is not None:  # some launchers show each process only its own device
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def fastest_dtype(device: torch.device) -> str:
    if device.type == "cpu":
        # Without these instructions bfloat16 is emulated, several times slower than float32.
        return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    module = torch.get_device_module(device)
    if not hasattr(module, "is_bf16_supported"):
        return "float32"
    native_only = {"including_emulation": False} if device.type in ("cuda", "xpu") else {}
    return "bfloat16" if module.is_bf16_supported(**native_only) else "float16"


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def has_fused_adamw(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    is_recent_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return is_recent_gpu and dtype.itemsize == 2


def has_bfloat16_blocks(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies in this dtype, with weights that it has laid out beforehand."""
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return is_native and dtype == torch.bfloat16 and torch.backends.mkldnn.is_available()


def compiles_well(device: torch.device) -> bool:
    """A CPU spends its time in matrix products, which compiling leaves as they are."""
    return device.type == "cuda"


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def recorded(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Repeats `work`'s kernels on the same tensors. `work` must bear being run twice."""
    if device.type != "cuda":
        return work
    # Warms up; and work that waits for the device fails here, where that harms nothing.
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads too
        output = work()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A plain copy to a GPU would first wait for all the work that is queued there."""
    if device.type != "cuda":
        return torch.tensor(values, dtype=dtype, device=device)
    return torch.tensor(values, dtype=dtype).pin_memory().to(device, non_blocking=True)


def free_memory(device: torch.device) -> int:
    """Bytes. Apple's GPUs share the host's memory."""
    if device.type in ("cpu", "mps"):
        return int(psutil.virtual_memory().available)
    module = torch.get_device_module(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + cached)


def total_memory(device: torch.device) -> int:
    if device.type in ("cpu", "mps"):
        return int(psutil.virtual_memory().total)
    return int(torch.get_device_module(device).mem_get_info(device)[1])


def keep_freed_tensors(up_to_mb: int) -> None:
    """Has glibc reuse their memory: faulting fresh pages in costs more than most ops."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, up_to_mb * 2**20)
        libc.mallopt(trim_threshold, 2**31 - 1)
