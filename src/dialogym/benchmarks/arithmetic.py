"""How fast the machine multiplies matrices, and how much of that a piece of work asks for."""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


def now(device: torch.device) -> float:
    """Once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak(device: torch.device, precision: str = "fp32") -> float:
    """Operations a second, in the best of several products of two large square matrices."""
    size, seconds = 8192 if device.type == "cuda" else 1536, []
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    for _ in range(12):
        started = now(device)
        matrix @ matrix
        seconds.append(now(device) - started)
    return 2 * size**3 / min(seconds)


def peak_memory(device: torch.device) -> float:
    """In gigabytes, so far: the most that tensors have taken of a GPU, or this whole process of the computer."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    import resource  # Windows has none

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9 * (1 if sys.platform == "darwin" else 1024)


def operations(work: Callable[[], object]) -> int:
    """Those of all its matrix products, with any on padding. Fused recurrent layers would hide theirs, so are off."""
    fused: tuple[Any, ...] = torch.backends.mkldnn, torch.backends.cudnn
    before = [backend.enabled for backend in fused]
    try:
        for backend in fused:
            backend.enabled = False
        with FlopCounterMode(display=False) as counter:
            work()
    finally:
        for backend, enabled in zip(fused, before, strict=True):
            backend.enabled = enabled
    return counter.get_total_flops()
