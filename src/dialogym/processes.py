"""The processes of one run, as `torchrun` starts them. Without it there is one, and nothing here does any work."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from dialogym.errors import DialogymError

T = TypeVar("T")
_PATIENCE = timedelta(days=7)  # the others wait while the first prepares the corpus


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if dist.is_initialized() else 1


@contextmanager
def joined() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE)
    try:
        yield
    except RuntimeError as error:
        if "gloo/transport" not in str(error):  # which is how a closed connection shows
            raise
        raise DialogymError("Another process of this run has stopped. Its own message says why.") from error
    finally:
        dist.destroy_process_group()


def gathered(value: T) -> list[T]:
    """Each process's value."""
    values: list[Any] = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def everyones(values: list[T]) -> list[T]:
    """The lists of all processes, as one."""
    return [each for own in gathered(values) for each in own]


def pooled(values: Tensor) -> Tensor:
    """The rows of all processes, one after another."""
    return torch.cat(gathered(values.cpu())).to(values.device)


def by_first(work: Callable[[], T]) -> T:
    """The first process does the work, and all get its result, or its message if the input is at fault."""
    if count() == 1:
        return work()
    try:
        result: Any = None if rank() else work()
    except DialogymError as error:
        result = DialogymError(str(error))
    result = gathered(result)[0]
    if isinstance(result, DialogymError):
        raise result
    return result


def averaged(values: Tensor) -> Tensor:
    if count() == 1:
        return values
    values = values.detach() / count()
    dist.all_reduce(values)
    return values


def share(rows: Any) -> Any:
    """This process's part of rows that every process has."""
    return rows[len(rows) * rank() // count() : len(rows) * (rank() + 1) // count()]


def parallel(loss: Callable[..., T], *networks: nn.Module) -> Callable[..., T]:
    """`loss`, such that its backward pass averages the networks' gradients over the processes."""
    if count() == 1:
        return loss
    return nn.parallel.DistributedDataParallel(_Loss(loss, networks), find_unused_parameters=True)


class _Loss(nn.Module):
    def __init__(self, loss: Callable[..., Any], networks: tuple[nn.Module, ...]) -> None:
        super().__init__()
        self.forward, self.networks = loss, nn.ModuleList(networks)
