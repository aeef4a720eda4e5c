"""The text environments as a `rollout_func` for TRL's `GRPOTrainer`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from dialogym.corpus.dialogues import Dialogue
from dialogym.envs.text_task import TextTask
from dialogym.errors import DialogymError, import_extra
from dialogym.models.trl import TrlModel

_MARK = "DIALOGYM-TURN"


@dataclass
class _Track:
    """One episode as a single sequence of ids."""

    prompt: list[int]
    ids: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    is_own: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.ids)

    def add(self, ids: list[int], log_probabilities: list[float] | None = None) -> None:
        """Ids with no log-probabilities are the environment's."""
        self.ids += ids
        self.log_probabilities += log_probabilities or [0.0] * len(ids)
        self.is_own += [int(log_probabilities is not None)] * len(ids)


class TrlEnvironment:
    """Gives a `GRPOTrainer` its `train_dataset`, `rollout_func` and `reward_funcs`.

    `TrlEnvironment("dialogym/Chat-v0", prompts=..., turns=3)` takes that environment's keywords. The trainer's
    `max_completion_length` is the limit of each turn.
    """

    def __init__(self, env_id: str, **arguments: Any) -> None:
        self.task = gymnasium.make_vec(env_id, 1, **arguments).task  # type: ignore[attr-defined]
        if not isinstance(self.task, TextTask):
            raise DialogymError(f"{env_id} is not played in text. Choose dialogym/Chat-v0 or dialogym/Negotiation-v0.")
        self.task.talks.try_partner([self.task.prompts[number] for number in range(min(3, len(self.task.prompts)))])

    def dataset(self) -> Any:
        """A row for each prompt. TRL hands `rollout_func` no other column, so the messages carry its number."""
        rows = [
            [{"role": message["role"], "content": message["content"], "example": number} for message in prompt]
            for number, prompt in enumerate(self.task.prompts)
        ]
        return import_extra("datasets", "trl").Dataset.from_dict({"prompt": rows})

    @staticmethod
    def episode_reward(episode_reward: Sequence[float | None], **_: Any) -> list[float | None]:
        """The reward function: the sum of the episode's rewards, which `rollout_func` has passed on."""
        return list(episode_reward)

    def rollout_func(self, prompts: Sequence[Any], trainer: Any) -> dict[str, Any]:
        """Play an episode for each prompt. `env_mask` is 1 on the ids that the model sampled, and 0 on all others."""
        if trainer.use_vllm:
            raise DialogymError("These rollouts sample from the trainer's own model. Set use_vllm=False.")
        if not all(isinstance(prompt, list) and "example" in prompt[-1] for prompt in prompts):
            raise DialogymError("The trainer's dataset must be this environment's dataset(), or a part of it.")
        if not (writer := TrlModel(trainer)).has_template:
            raise DialogymError("The tokenizer has no chat template. Choose a chat model, or set its chat_template.")
        talks, examples = self.task.talks, [prompt[-1]["example"] for prompt in prompts]
        # A prompt's samples share their seed, so that they differ by what the agent says and not by the partner's luck.
        rngs = (np.random.default_rng([trainer.args.seed, trainer.state.global_step, number]) for number in examples)
        starts = [self.task.prompts[number] for number in examples]
        talks.reset(starts, [int(rng.integers(2**63)) for rng in rngs])
        with writer.unwrapped() as model:
            tracks, rewards = self._play(writer, model, starts)
        return {
            "prompt_ids": [track.prompt for track in tracks],
            "completion_ids": [track.ids for track in tracks],
            "logprobs": [track.log_probabilities for track in tracks],
            "env_mask": [track.is_own for track in tracks],
            "episode_reward": [None if np.isnan(reward) else reward for reward in rewards.tolist()],
            "messages": [list(dialogue) for dialogue in talks.dialogues],
        } | {name: values.tolist() for name, values in talks.figures().items()}

    def _play(self, writer: TrlModel, model: Any, starts: Sequence[Dialogue]) -> tuple[list[_Track], np.ndarray]:
        """Extends each track by ids. Encoding the whole talk again would not give the ids that were sampled."""
        talks = self.task.talks
        tracks, rewards = [_Track(writer.prompt(dialogue)) for dialogue in talks.dialogues], np.zeros(len(starts))
        room = (
            getattr(model.config.get_text_config(), "max_position_embeddings", np.inf)
            - writer.sampling["max_new_tokens"]
        )
        for slot in [slot for slot, track in enumerate(tracks) if len(track) > room]:
            tracks[slot] = track = _Track(writer.prompt(starts[slot]))
            if len(track) > room:
                raise DialogymError(
                    f"A prompt has {len(track)} tokens, and the model has room for {room} before a turn. "
                    "Shorten it, or lower max_completion_length."
                )
            track.add(writer.ends[:1])  # the partner spoke first and left no room, and TRL wants some completion
            rewards[[slot]] = talks.end([slot])
        while slots := talks.waiting():
            prompts = [tracks[slot].prompt + tracks[slot].ids for slot in slots]
            chances = _Chances(writer.sampling["temperature"])
            written = writer.write(model, prompts, logits_processor=[chances])
            for slot, ids, log_probabilities in zip(slots, written, chances.of(written), strict=True):
                tracks[slot].add(ids, log_probabilities)
            thoughts, texts = zip(*map(writer.template.split, prompts, written), strict=True)
            rewards[slots] += talks.say(slots, texts, written, thoughts, [*map(writer.is_cut, written)])
            full = []
            for slot in talks.waiting():
                heard = _bridge(writer, tracks[slot], talks.slots[slot].dialogue[-1]["content"])
                if len(tracks[slot]) + len(heard) > room:
                    full.append(slot)
                else:
                    tracks[slot].add(heard)
            rewards[full] += talks.end(full)
        return tracks, rewards


def _bridge(writer: TrlModel, track: _Track, text: str) -> list[int]:
    """What the template puts between two of the agent's turns: the end of one, and the partner's `text`."""
    turns = (("user", "Hello."), ("assistant", _MARK), ("user", text))
    whole = writer.template.rendered([{"role": role, "content": said} for role, said in turns])
    ids = writer.tokenizer.encode(whole.partition(_MARK)[2], add_special_tokens=False)
    return ids[1:] if track.ids[-1] in writer.ends and ids[:1] == track.ids[-1:] else ids


class _Chances:
    """A logits processor that notes each sampled token's log-probability, and so keeps only one step's logits."""

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature
        self._last: Tensor | None = None
        self._noted: list[Tensor] = []

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._note(ids[:, -1:])
        self._last = (scores / self.temperature).log_softmax(-1)
        return scores

    def of(self, written: list[list[int]]) -> list[list[float]]:
        """The last step's tokens have not been seen yet. A row that had ended by then drops its entry."""
        self._note(torch.tensor([ids[-1:] for ids in written]))
        return [row[: len(ids)] for row, ids in zip(torch.cat(self._noted, 1).tolist(), written, strict=True)]

    def _note(self, tokens: Tensor) -> None:
        if self._last is not None:
            self._noted.append(self._last.gather(1, tokens.to(self._last.device)))
