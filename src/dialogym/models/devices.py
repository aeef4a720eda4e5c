"""Choosing the device and the precision, and seeding a stage."""

import ctypes
import platform
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch

from dialogym import processes
from dialogym.errors import DialogymError
from dialogym.settings import device_name, fastest_precision

_FROZEN_PRECISION = ContextVar("frozen_precision", default="auto")


def pick_device(name: str | torch.device) -> torch.device:
    if isinstance(name, str):
        device_name(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise DialogymError(
            f"The device {name} was asked for, but PyTorch {torch.__version__} finds "
            f"{torch.cuda.device_count() or 'no'} CUDA GPU here. Use --device cpu or --device auto."
        )
    if device.type == "cuda" and (here := processes.on_this_machine()) > 1:
        if isinstance(name, str) and device.index is not None:
            raise DialogymError(
                f"With --device {name}, all {here} processes would share one GPU. Use --device cuda, which gives each "
                "its own, and choose among the GPUs by CUDA_VISIBLE_DEVICES."
            )
        if here > (gpus := torch.cuda.device_count()):
            raise DialogymError(
                f"There are {here} processes on this machine and {gpus} GPU(s), and each process needs its own. "
                f"Give torchrun --nproc-per-node {gpus}, or use --device cpu."
            )
    return device


@contextmanager
def frozen_in(precision: str) -> Iterator[None]:
    """The precision of the pretrained partners, judges, classifiers and critics that are opened meanwhile."""
    token = _FROZEN_PRECISION.set(precision)
    try:
        yield
    finally:
        _FROZEN_PRECISION.reset(token)


def pick_dtype(device: torch.device, precision: str | None = None) -> torch.dtype:
    """For a pretrained transformer. With no `precision`, it has that of `frozen_in`."""
    chosen = precision or _FROZEN_PRECISION.get()
    if chosen not in ("auto", "fp32", "bf16"):
        raise DialogymError(f"precision cannot be {chosen!r}. Choose auto, fp32 or bf16.")
    return (
        torch.bfloat16 if (fastest_precision(str(device)) if chosen == "auto" else chosen) == "bf16" else torch.float32
    )


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False)


def release_memory() -> None:
    """glibc keeps what was freed, though a growing cache never fits there again. Long talks would take 5 times more."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: RuntimeError) -> bool:
    """A CPU's allocator has no error of its own."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def uniform(like: torch.Tensor) -> torch.Tensor:
    """Sampling noise for each entry of `like`, drawn on its device."""
    return torch.rand(like.shape, device=like.device)


def seed_stage(seed: int, stage: str, same_in_all: bool = False) -> np.random.Generator:
    """Seed torch and give a NumPy generator, so that a stage is the same whichever stages ran before it.

    Each process gets other numbers, unless `same_in_all`. The global generators are seeded for a user's reward.
    """
    process = [] if same_in_all or not processes.rank() else [processes.rank()]
    rng = np.random.default_rng([seed, zlib.crc32(stage.encode()), *process])
    number = int(rng.integers(2**63))
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number % 2**32)
    return rng
