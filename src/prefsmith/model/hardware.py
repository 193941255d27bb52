"""Device and dtype selection, and memory management."""

import ctypes
import gc
import math
import mmap
import os
import platform
import sys
from collections.abc import Callable

import torch

from prefsmith.core.errors import PrefsmithError

# Parameter numbers of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def choose_devices(name: str) -> list[torch.device]:
    """Return the devices that `--device name` allows. Under torchrun, the local rank's GPU is first."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return [torch.device("cpu")]
    gpu_count = torch.cuda.device_count()
    if not gpu_count:
        raise PrefsmithError(f"--device {name}: torch finds no GPU. Use --device cpu.")
    explicit_index = name.partition(":")[2]
    first_index = int(explicit_index or os.environ.get("LOCAL_RANK", "0"))
    if first_index >= gpu_count and not explicit_index:
        raise PrefsmithError(
            f"LOCAL_RANK={first_index} has no GPU of its own: torch finds {gpu_count}. "
            f"Use --nproc-per-node {gpu_count}, or --device cpu."
        )
    if first_index >= gpu_count:
        raise PrefsmithError(f"There is no GPU {first_index}: torch finds {gpu_count}, numbered from 0.")
    if explicit_index:
        return [torch.device("cuda", first_index)]
    return [torch.device("cuda", (first_index + offset) % gpu_count) for offset in range(gpu_count)]


def choose_device(name: str) -> torch.device:
    return choose_devices(name)[0]


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `--dtype name`. "auto" is bfloat16 if `device` supports it natively, else float32."""
    if name == "int8" and device.type != "cpu":
        raise PrefsmithError("--dtype int8 runs only on a CPU. Use --dtype bfloat16, or add --device cpu.")
    if name == "int8" and not (torch.backends.mkldnn.is_available() and has_cpu_feature("avx2")):
        raise PrefsmithError(
            "--dtype int8 needs an x86 CPU with AVX2, and torch with oneDNN. Use --dtype auto."
        )
    if name != "auto":
        return getattr(torch, name)
    # Emulated bfloat16 is slower than float32.
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = has_cpu_feature("avx512_bf16") or has_cpu_feature("amx_bf16")
    return torch.bfloat16 if is_native else torch.float32


def get_free_memory(device: torch.device) -> float:
    """Return the free bytes, including those that torch's allocator has cached. A CPU has no limit."""
    if device.type == "cpu":
        return math.inf
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU `tensor` to `device` without waiting for queued GPU work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def start_copy_to_cpu(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Queue a copy of `tensor`. The returned function waits for it, but not for GPU work queued later."""
    if not tensor.is_cuda:
        return lambda: tensor
    cpu_tensor = tensor.to("cpu", non_blocking=True)
    copy_event = torch.cuda.current_stream(tensor.device).record_event()

    def wait_for_copy() -> torch.Tensor:
        copy_event.synchronize()
        return cpu_tensor

    return wait_for_copy


def has_cpu_feature(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def tune_cpu_memory(kernel_cache_size: int = 128) -> None:
    """Configure oneDNN's caches and the glibc allocator for a CPU. The first call sets the cache size."""
    # oneDNN compiles a 1 MB kernel per matrix shape. By default oneDNN and torch each cache 1,024 of them.
    for variable_name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable_name, str(kernel_cache_size))
    # By default glibc returns each layer's tensors to the OS, and reallocation takes a seventh of the time.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Return the memory of a finished training run to the system."""
    gc.collect()  # Sharded modules have reference cycles.
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_tensor(tensor: torch.Tensor) -> None:
    """Release the memory pages of a weight that has been copied. `tensor` must not be used afterwards.

    A memory-mapped weight would otherwise stay resident as long as any other weight of the same file.
    """
    if tensor.is_cpu and tensor.is_contiguous() and sys.platform == "linux":
        # Only pages that lie entirely within the tensor.
        start = (tensor.data_ptr() + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE
        length = max(0, tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
