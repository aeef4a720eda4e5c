"""LoRA, and the fast way through the frozen linear layers that it is added to."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dialogym.errors import import_extra
from dialogym.models.hub import library
from dialogym.models.quantized import packed_product, plain_product

_SCALE = 2  # of what LoRA adds: its alpha over its rank
_SAME_INPUT = re.compile(r"(?<=\.)(?:(?P<attention>[qkv])|(?P<gated>gate|up))_proj$")
_MOST_NOTED = 2**29  # bytes
_MOST_PACKED = 2**32  # bytes; a larger model is not worth a second copy


def _linear_layers(model: Any) -> dict[str, Any]:
    """But for a mixture's experts, each of which sees few tokens: LoRA on them makes a step several times slower."""
    kinds = nn.Linear, library().Conv1D
    return {name: part for name, part in model.named_modules() if isinstance(part, kinds) and ".experts." not in name}


def add_lora(model: Any, rank: int, everywhere: bool = False) -> Any:
    """To the linear layers, in place, and with `everywhere` to a mixture's experts too. Gives peft's wrapper."""
    peft, layers = import_extra("peft", "transformers"), _linear_layers(model)
    # A Mamba block reads the weights of its last layer directly, so LoRA could not reach it.
    unreached = [f"{name}.out_proj" for name, module in model.named_modules() if hasattr(module, "conv1d")]
    names = [name for name in layers if name not in unreached and layers[name] is not model.get_output_embeddings()]
    transposed = not all(isinstance(layer, nn.Linear) for layer in layers.values())
    targets = "all-linear" if everywhere else names
    config = peft.LoraConfig(r=rank, lora_alpha=_SCALE * rank, target_modules=targets, fan_in_fan_out=transposed)
    return peft.get_peft_model(model, config)


@torch.no_grad()
def merge_lora(wrapper: Any) -> Any:
    """The model with LoRA as part of its weights. It goes a layer at a time, so it needs next to no memory."""
    chance = torch.Generator(wrapper.device).manual_seed(0)
    for layer in wrapper.modules():
        if hasattr(layer, "get_delta_weight"):
            weight = layer.get_param() if hasattr(layer, "get_param") else layer.base_layer.weight  # experts, or one
            merged = layer.get_delta_weight("default").float().add_(weight)
            if weight.dtype == torch.bfloat16:
                # Rounding to the nearest would drop every small change. Rounding by chance keeps them on average.
                bits = merged.view(torch.int32)
                bits.add_(torch.empty_like(bits).random_(2**16, generator=chance)).bitwise_and_(-(2**16))
            weight.copy_(merged)
    return wrapper.unload()


class FrozenLayers:
    """Takes over the linear layers of a model whose own weights never change.

    On a CPU, each matrix is packed once, and joined with those that take the same input. No token is worked out twice
    in a pass. And while the policy samples, the layers can note their output for each token. The pass that makes the
    gradient then recalls it, so that only its backward half has large products.

    LoRA is not folded into the matrices for sampling: packing them again at each step costs more than its products do,
    and bf16 would round most of it away.
    """

    def __init__(self, model: Any) -> None:
        self.has_lora, self.operations = True, 0
        self.last: tuple[Any, ...] = (None, None)
        """The `_Group` that was last called, its input, and each of its layers' outputs."""
        self.plan: _Plan | None = None
        self._known: dict[str, dict[int, int]] | None = None
        self.noted = Counter[_Group]()
        """The tokens that each has noted. One that misses a pass, as in latent attention, stays behind for good."""
        self._adapted = [part for part in model.modules() if hasattr(part, "lora_B")]
        siblings = defaultdict(list)
        for name, linear in _linear_layers(model).items():
            if ".lora_" not in name and type(linear) in (nn.Linear, library().Conv1D):  # a subclass may do more
                name = name.removesuffix(".base_layer")
                siblings[_SAME_INPUT.sub(lambda found: found.lastgroup or "", name)].append(model.get_submodule(name))
        is_packed = model.device.type == "cpu" and model.num_parameters() * model.dtype.itemsize <= _MOST_PACKED
        self.groups: list[_Group] = []
        for layers in siblings.values():
            group = _Group(self, layers, is_packed)
            self.groups += [group] if group.packed else [_Group(self, [layer], False) for layer in layers]
        self.room = _MOST_NOTED // max(sum(sum(group.sizes) for group in self.groups) * model.dtype.itemsize, 1)

    def adds_nothing(self) -> bool:
        """Whether LoRA is still as it began."""
        return not any(layer.lora_B["default"].weight.any() for layer in self._adapted)

    def _switch(self, has_lora: bool) -> None:
        self.has_lora = has_lora
        for layer in self._adapted:  # for those that were left to peft, such as Falcon's
            layer.set_scale("default", float(has_lora))

    @contextmanager
    def using(self, has_lora: bool) -> Iterator[None]:
        """Surrounds passes between which no weight changes. Without LoRA, the model is the reference."""
        self._switch(has_lora)
        for group in self.groups:
            group.joined_lora = group.join_lora() if has_lora else ()
        try:
            yield
        finally:
            self._switch(True)
            self.last = None, None
            for group in self.groups:
                group.joined_lora = None

    @contextmanager
    def remembering(self) -> Iterator[None]:
        self._known, self.noted = defaultdict(dict), Counter()
        try:
            yield
        finally:
            self._known = None

    @contextmanager
    def watching(self, part: str, keys: list[int]) -> Iterator[None]:
        """Surrounds a pass through one `part` of the model. Each key stands for a token, with all those before it."""
        known, room = (self._known[part], self.room) if self._known is not None and self.has_lora else ({}, 0)
        start, fresh = len(known), {key: place for place, key in enumerate(keys) if key not in known}
        places = torch.tensor([*fresh.values()], dtype=torch.long)
        if keys and start + len(fresh) <= room:
            known |= {key: slot for slot, key in enumerate(fresh, start)}
            self.plan = _Plan(places, torch.tensor([known[key] for key in keys]), start, Counter())
        elif len(fresh) < len(keys):
            recalled = {key: known[key] for key in keys if key in known}
            slots = {key: slot for slot, key in enumerate([*recalled, *fresh])}
            old = torch.tensor([*recalled.values()], dtype=torch.long)
            self.plan = _Plan(places, torch.tensor([slots[key] for key in keys]), start, Counter(), old)
        try:
            yield
        except BaseException:
            known.clear()  # the later layers have not noted the fresh tokens
            self.noted.clear()
            raise
        finally:
            self.plan = None


class _Plan(NamedTuple):
    fresh: Tensor
    """The tokens of the pass that have to be worked out."""
    slots: Tensor
    """Where each token's output lies: in the notes, or else among those that are `recalled` and then the fresh."""
    start: int
    """How many tokens the notes have. The fresh ones go after those."""
    calls: Counter["_Group"]
    """A few models use a layer twice in a pass."""
    recalled: Tensor | None = None
    """Only where the fresh ones are not noted, as for want of room: the notes that the pass uses."""


class _Group:
    """Linear layers that take the same input. Each is a plain one, or peft's around a plain one."""

    def __init__(self, owner: FrozenLayers, layers: list[Any], is_packed: bool) -> None:
        self._owner, self._linears = owner, [getattr(layer, "base_layer", layer) for layer in layers]
        self._notes: dict[int, Tensor] = {}
        self.lora = [(x.lora_A["default"].weight, x.lora_B["default"].weight) for x in layers if hasattr(x, "lora_A")]
        self.joined_lora: tuple[Tensor, ...] | None = None
        weights, biases = [*map(_weight, self._linears)], [x.bias for x in self._linears if x.bias is not None]
        self.sizes, self._dtype, self.packed = [*map(len, weights)], weights[0].dtype, None
        if is_packed and len(biases) in (0, len(layers)) and len({weight.shape[1] for weight in weights}) == 1:
            self.packed = packed_product(torch.cat(weights), torch.cat(biases) if biases else None)
        for place, layer in enumerate(layers):
            layer.forward = partial(self._forward, place)

    @torch.no_grad()
    def join_lora(self) -> tuple[Tensor, ...]:
        """Two matrices that take the input to what LoRA adds to all the outputs."""
        if not self.lora:
            return ()
        downs, ups = zip(*self.lora, strict=True)
        return (_SCALE * torch.cat(downs)).to(self._dtype).T, torch.block_diag(*ups).to(self._dtype).T

    def _forward(self, place: int, given: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self._output(place, given)
        lora, weight = self.lora[place] if self.lora and self._owner.has_lora else (), _weight(self._linears[place])
        self._owner.operations += 2 * given.requires_grad * weight.numel() * given.shape[:-1].numel()
        return _Gradient.apply(partial(self._output, place, given), weight, given, *lora)

    def _output(self, place: int, given: Tensor) -> Tensor:
        owner, plan = self._owner, self._owner.plan
        if place and owner.last[0] is self and owner.last[1] is given:
            return owner.last[2][place]
        rows = given.reshape(-1, given.shape[-1])
        if plan is None or len(plan.slots) != len(rows) or owner.noted[self] < plan.start:
            output = self._product(rows)
        elif plan.recalled is not None:
            plan.calls[self] += 1
            output = self._product(rows.index_select(0, plan.fresh))
            if len(plan.recalled):
                output = torch.cat([self._notes[plan.calls[self]].index_select(0, plan.recalled), output])
            output = output.index_select(0, plan.slots)
        else:
            plan.calls[self] += 1
            if (notes := self._notes.get(plan.calls[self])) is None:
                notes = self._notes[plan.calls[self]] = torch.empty(owner.room, sum(self.sizes), dtype=self._dtype)
            if count := len(plan.fresh):
                notes[plan.start : plan.start + count] = self._product(rows.index_select(0, plan.fresh))
            output, owner.noted[self] = notes.index_select(0, plan.slots), plan.start + count
        output = output.view(*given.shape[:-1], -1)
        if len(self.sizes) == 1:
            return output
        owner.last = self, given, output.split_with_sizes(self.sizes, -1)
        return owner.last[2][place]

    def _product(self, rows: Tensor) -> Tensor:
        rows, lora = rows.to(self._dtype), self.join_lora() if self.joined_lora is None else self.joined_lora
        self._owner.operations += 2 * rows.numel() * sum(self.sizes)
        added = rows.mm(lora[0]).mm(lora[1]) if lora else None
        if self.packed:
            return self.packed(rows, added)
        return plain_product(_weight(self._linears[0]), self._linears[0].bias, rows, added)


def _weight(linear: Any) -> Tensor:
    """[outputs, inputs]. GPT-2's layers have it the other way round."""
    return linear.weight if isinstance(linear, nn.Linear) else linear.weight.T


class _Gradient(torch.autograd.Function):
    """Of `given @ (weight + _SCALE * up @ down).T`, however that output was come by."""

    @staticmethod
    def forward(context: Any, output: Callable[[], Tensor], weight: Tensor, given: Tensor, *lora: Tensor) -> Tensor:
        context.save_for_backward(weight, *([given, *lora] if lora else ()))
        return output().detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, *rest = (part.to(gradient.dtype) for part in context.saved_tensors)
        if not rest:
            return None, None, gradient @ weight
        (given, down, up), gradient = rest, gradient.reshape(-1, len(weight))
        rows, low = given.reshape(len(gradient), -1), _SCALE * (gradient @ up)
        of_given = (low @ down).addmm_(gradient, weight).view(given.shape) if context.needs_input_grad[2] else None
        return None, None, of_given, low.T @ rows, ((_SCALE * (down @ rows.T)) @ gradient).T
