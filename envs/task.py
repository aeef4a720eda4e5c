"""An environment's view of a `CascadeBatch`: one agent frozen, and NumPy at the edge.

A `Task` is a batch of slots. The single environments, their batched twins and the library adapters all
drive one, so that none of them has rules of its own.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from gymnasium import logger, spaces
from torch import Tensor

from dialogym.envs.cascade_batch import CascadeBatch, Examples
from dialogym.envs.single import ActionError, Infos, Stepped, chosen_examples, use_one_thread_in_a_worker
from dialogym.errors import DialogymError
from dialogym.models.language import gaps, tidy
from dialogym.reports.terminal import one_line
from dialogym.rewards.mix import Mix, RewardSpec, parse_terms, trains_on
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import Resources
from dialogym.settings import RewardSettings

Observation = dict[str, np.ndarray]

_OPEN: WeakValueDictionary[str, Resources] = WeakValueDictionary()
_SETTINGS = {"temperature", "recipe", "generator", *RewardSettings.model_fields} - {"reward"}
_RENDERED = ("query", "retrieved_query", "retrieved_response", "skeleton", "response")


class Task:
    fields: tuple[str, ...]
    """The batch's token tensors that are observed."""
    position: str | None = None
    """The batch's counter that is observed as `position`."""
    in_subwords: tuple[str, ...] = ()
    """The `fields` that a language model sees in its own tokens."""
    needs_words = False
    """Whether to leave out the examples that retrieve nothing."""

    def __init__(
        self,
        slots: int,
        reward: RewardSpec = "critic",
        run: str | Path | None = None,
        split: str = "train",
        retrieval: str = "query",
        partner: str = "sample",
        device: str = "cpu",
        **settings: Any,
    ) -> None:
        use_one_thread_in_a_worker()
        if partner not in ("sample", "greedy"):
            raise DialogymError(f'partner must be "sample" or "greedy", not {partner!r}.')
        for name in settings.keys() - _SETTINGS:
            raise DialogymError(
                f"An environment has no argument {name}. It takes reward, run, split, retrieval, partner, device, "
                f"render_mode, {', '.join(sorted(_SETTINGS))}."
            )
        terms = parse_terms(reward)
        if trains_on(terms, "skeleton_f1") and retrieval != "response":
            raise DialogymError('The reward skeleton_f1 needs retrieval="response".')
        self.resources = resources = shared_resources(run, device=str(device), **settings)
        examples = Examples.of(resources.corpus, resources.neighbours, split, retrieval)
        examples = examples.with_words() if self.needs_words else examples
        self.batch = CascadeBatch(examples, Mix(terms, resources), resources.device, resources.subwords)
        self.core = self.batch
        """The same, by the name that a task of your own may use."""
        self.batch.resize(slots)
        self._noise = (
            torch.zeros(slots, self.batch.noise_width, device=resources.device) if partner == "sample" else None
        )
        self.subwords = resources.subwords if "response" in self.fields else None
        """Where the acting agent is a language model, it sees and writes the ids of its own tokenizer."""
        self.tokenizer: Any = self.subwords.tokenizer if self.subwords else resources.vocabulary
        boxes = {field: self._box(field) for field in self.fields}
        if self.position:
            boxes["position"] = spaces.Box(0, self.batch.noise_width, (1,), np.int64)
        self.observation_space: Any = spaces.Dict(boxes)
        self.action_space = self.make_action_space()

    def _box(self, field: str) -> spaces.Space:
        if self.subwords and field in self.in_subwords:
            return spaces.Box(0, self.subwords.size - 1, (self.batch.response_length,), np.int64)
        return spaces.Box(0, len(self.resources.vocabulary) - 1, (self.batch.max_length,), np.int64)

    def _respond_with(self, actions: Tensor) -> None:
        self.batch.respond(self.subwords.from_own(actions) if self.subwords else actions)

    def _observed(self, field: str) -> Tensor:
        if not (self.subwords and field in self.in_subwords):
            return getattr(self.batch, field)
        if field == "response":
            return self.subwords.to_own(self.batch.response)
        episodes, width = self.batch.episodes(), self.batch.response_length
        texts = map(tidy, episodes.queries) if field == "query" else (gaps(text, "_") for text in episodes.skeletons)
        rows = self.subwords.own_ids(list(texts))
        return torch.tensor([row[-width:] + [self.subwords.end] * (width - len(row)) for row in rows])

    def make_action_space(self) -> spaces.Space:
        raise NotImplementedError

    def act(self, actions: Tensor) -> None:
        """Take every slot's action, and let the frozen partner play wherever its turn has come."""
        raise NotImplementedError

    def open(self, slots: Tensor) -> None:
        """Let the frozen partner play, if it moves first."""

    def start(
        self, slots: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any] | None = None
    ) -> Infos:
        """Start an episode in each of `slots`, with all its chance drawn from that slot's own generator.

        Each info has the example's number. `options` may choose it: `{"example": n}`, or one number for each slot.
        """
        batch, chosen = self.batch, (options or {}).get("example")
        if chosen is None:
            for name in (options or {}).keys() - {"example", "reset_mask"}:
                logger.warn('reset() ignores the option %r. Choose an example by {"example": number}.', name)
            examples = np.array([rngs[slot].integers(len(batch.examples)) for slot in slots])
        else:
            examples = chosen_examples(chosen, len(batch), len(batch.examples))[slots]
        # One draw a slot: the first number picks the random response, and the rest are the partner's noise.
        draws = np.stack([rngs[slot].random(1 + batch.noise_width, np.float32) for slot in slots])
        index = self._tensor(slots)
        batch.restart(index, examples, batch.examples.random_pairs(examples, draws[:, 0]))
        if self._noise is not None:
            self._noise[index] = self._tensor(draws[:, 1:])
        self.open(index)
        return {slot: {"example": example} for slot, example in zip(slots.tolist(), examples.tolist(), strict=True)}

    def advance(self, actions: Any) -> Stepped:
        """The episodes that end are scored in one call of the reward. A slot that ended before ignores its action."""
        batch, before = self.batch, self.batch.done.clone()
        self.act(self._tensor(self._checked(actions)))
        finished = (batch.done ^ before).cpu().numpy()
        rewards, infos = np.zeros(len(batch)), Infos()
        if slots := np.flatnonzero(finished).tolist():
            episodes = batch.episodes(self._tensor(np.array(slots)))
            total, terms = batch.score(episodes)
            rewards[finished] = total.nan_to_num().cpu().numpy()  # a learner outside cannot leave an episode out
            rows = zip(slots, episodes.describe(), *(v.tolist() for v in (total.isnan(), *terms.values())), strict=True)
            for slot, texts, unscored, *values in rows:
                infos[slot] = {**texts, "reward_terms": dict(zip(terms, values, strict=True)), "unscored": unscored}
        return Stepped(rewards, finished, np.zeros_like(finished), infos)

    def observe(self) -> Observation:
        """New arrays, with the slots first."""
        tensors = {field: self._observed(field) for field in self.fields}
        if self.position:
            tensors["position"] = getattr(self.batch, self.position)[:, None]
        return {name: tensors[name].cpu().numpy().copy() for name in self.observation_space.spaces}

    def render(self) -> list[str]:
        return [
            "".join(f"{field.replace('_', ' ') + ':':<20}{one_line(texts[field])}\n" for field in _RENDERED)
            for texts in self.batch.episodes().describe()
        ]

    def _checked(self, actions: Any) -> np.ndarray:
        space, array = self.action_space, np.asarray(actions)
        shape = (len(self.batch), *(space.shape or ()))
        if array.shape != shape:
            wanted, got = (shape, array.shape) if len(self.batch) > 1 else (shape[1:], array.shape[1:])
            raise ActionError(f"The action space is {space}, so actions must have shape {wanted}, not {got}.")
        if isinstance(space, spaces.Discrete):
            inside = (array >= 0) & (array < space.n) if array.dtype.kind in "iub" else np.zeros(shape, dtype=bool)
        else:
            inside = (array == 0) | (array == 1)  # Stable-Baselines3 gives these as floats
        if not inside.all():
            raise ActionError(f"The action {array[~inside].tolist()[0]!r} is outside the action space, {space}.")
        return array.astype(np.int64)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.batch.device)


def shared_resources(run: str | Path | None, **settings: Any) -> Resources:
    """The environments of one process share their corpus and their frozen models."""
    path = RunFolder.open(run).path.resolve()
    key = repr((path, (path / "run.json").stat().st_mtime_ns, sorted(settings.items())))
    resources = _OPEN.get(key) or Resources.open(run, **settings)
    _OPEN[key] = resources
    return resources
