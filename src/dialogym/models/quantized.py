"""Products with frozen weights that a CPU does faster: packed once, or in 8 or 16 bits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Product = Callable[[Tensor], Tensor]

_FEW_ROWS = 40
"""Up to this many rows, a product takes as long as reading its matrix from memory."""
_MANY_ROWS = 384
_RESCORED, _OUTLIERS = 64, 16
_FEWEST_PACKED = 2**15  # weights; a smaller matrix stays in the processor's cache


def plain_product(weight: Tensor, bias: Tensor | None, rows: Tensor, added: Tensor | None) -> Tensor:
    """`rows @ weight.T + added + bias`. The first sum is rounded only once, or bf16 would drop a small `added`."""
    if added is None:
        return nn.functional.linear(rows, weight, bias)
    return added.addmm_(rows, weight.T) if bias is None else added.addmm_(rows, weight.T).add_(bias)


def packed_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor, Tensor | None], Tensor] | None:
    """`plain_product` for a CPU, with a copy of the matrix that is laid out once, and not at each call.

    PyTorch has no public operator for that. So it is None where these are missing or give another result.
    """

    def product(rows: Tensor, added: Tensor | None) -> Tensor:
        if added is None:
            return torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(rows, added, packed, bias, "add")

    if weight.numel() < _FEWEST_PACKED:
        return None
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _FEW_ROWS)
        rows, added = weight[:2].contiguous(), weight.T[:2].contiguous()
        wanted = plain_product(weight, bias, rows, None)
        errors = torch.cat([product(rows, None) - wanted, product(rows, added) - added - wanted])
    except (AttributeError, RuntimeError, TypeError):
        return None
    return product if errors.abs().max() <= 0.02 * wanted.abs().max() else None


def has_int8(device: torch.device) -> bool:
    """Without the VNNI instructions, sums of 8-bit products are slow, and can overflow."""
    has_instructions = bool(torch.cpu.get_capabilities().get("avx512_vnni"))
    return device.type == "cpu" and has_instructions and torch.backends.mkldnn.is_available()


class Int8Linear(nn.Module):
    """`x @ weight.T` for [rows, inputs], without gradients. Each row has its own scale, so no row blurs another."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        # Inputs that run large have small weights. Evening the two out leaves fewer outliers to round.
        self._balance = weight.abs().amax(0).clamp(min=1e-6).sqrt()
        self._weight, self._scales = _rounded(weight / self._balance)

    def forward(self, x: Tensor) -> Tensor:
        rounded, scales = _rounded(x * self._balance)
        return torch._int_mm(rounded, self._weight.T).float().mul_(scales).mul_(self._scales.T)


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Integers, and the scale of each row. It overwrites `rows`."""
    scales = _scales(rows)
    return rows.div_(scales).round_().to(torch.int8), scales


def has_fp16(device: torch.device) -> bool:
    return device.type == "cpu" and "fbgemm" in torch.backends.quantized.supported_engines


@contextmanager
def replacing(products: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Within it, each layer computes the given product in place of its own."""
    for layer, product in products.items():
        layer.forward = product
    try:
        yield
    finally:
        for layer in products:
            del layer.forward


def _scales(rows: Tensor) -> Tensor:
    """What each row of [N, width] is divided by, so that it reaches ±127: [N, 1]."""
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-30) / 127


def _int8_product(weight: Tensor, usual_rows: int) -> Product:
    """`weight` is [outputs, inputs]. Each of its rows, and each row that it multiplies, has a scale of its own."""
    own = _scales(weight)
    packed = torch.ops.onednn.qlinear_prepack(
        (weight / own).round_().to(torch.int8).contiguous(), [usual_rows, weight.shape[1]]
    )
    matrix, middle = (packed, own.flatten(), torch.zeros(len(own), dtype=torch.long)), torch.tensor(128.5)

    def product(rows: Tensor) -> Tensor:
        scales = _scales(rows)
        whole = torch.addcdiv(middle, rows, scales).to(torch.uint8)  # rounded, and with 128 for zero
        found = torch.ops.onednn.qlinear_pointwise(whole, 1.0, 128, *matrix, None, 1.0, 0, rows.dtype, "none", [], "")
        return found.mul_(scales)

    return product


class _Int8Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, forwards: Product, backwards: Product) -> Tensor:
        context.backwards = backwards
        return forwards(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.backwards(gradient), None, None


def int8_layer(weight: Tensor, bias: Tensor) -> Product:
    """For training: rows [N, inputs] times a frozen `weight` [inputs, outputs], and the gradient back, in 8 bits."""
    forwards, backwards = _int8_product(weight.T, _MANY_ROWS), _int8_product(weight, _MANY_ROWS)
    return lambda rows: _Int8Function.apply(rows, lambda rows: forwards(rows).add_(bias), backwards)


def fp16_layer(weight: Tensor, bias: Tensor | None) -> Product:
    """For decoding: a few rows are multiplied, in 32 bits, by a 16-bit copy of `weight` [outputs, inputs]."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight.detach().contiguous(), bias)

    def product(rows: Tensor) -> Tensor:
        if len(rows) > _FEW_ROWS:
            return nn.functional.linear(rows, weight, bias)
        return torch.ops.quantized.linear_dynamic_fp16(rows, packed)

    return product


def screened_logits(table: Tensor, sizes: Tensor) -> Product:
    """For decoding: the logits of a few rows in 8 bits, of which the highest are then worked out again in 32.

    The others matter only by their sum, in which their errors cancel. `table` is [tokens, width], and `sizes` says
    how large each feature tends to be. A few of GPT-2's are a hundred times the rest, and those are never rounded.
    """
    large, centre = sizes.topk(min(_OUTLIERS, len(sizes))).indices, table.mean(0)
    rough = _int8_product((table - centre).index_fill_(1, large, 0), _FEW_ROWS)
    exact = torch.cat([(table[:, large] - centre[large]).T, table.new_ones(1, len(table))])

    def product(rows: Tensor) -> Tensor:
        if len(rows) > _FEW_ROWS:
            return nn.functional.linear(rows, table)
        logits = rough(rows.index_fill(1, large, 0)).addmm_(torch.column_stack([rows[:, large], rows @ centre]), exact)
        best = logits.topk(min(_RESCORED, len(table)), sorted=False).indices
        return logits.scatter_(1, best, (nn.functional.embedding(best, table) @ rows[..., None]).squeeze(2))

    return product
