"""Adapters to and from TRL's `reward_funcs` convention. Neither needs TRL itself."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from dialogym import processes
from dialogym.corpus.dialogues import Dialogue, as_dialogue, split_thought
from dialogym.models.trl import TrlModel
from dialogym.plugins import name_of
from dialogym.policies.policy import awaited
from dialogym.rewards.episodes import Episodes, Reward, Training
from dialogym.rewards.mix import Mix, RewardSpec, open_mix, parse_terms

_REASONING = ("reasoning_content", "thinking")


def to_trl(reward: RewardSpec, run: str | None = None, **settings: Any) -> Callable[..., list[float | None]]:
    """A function for a TRL trainer's `reward_funcs`. The dataset's columns are the extras, `reference` among them."""
    return _RewardFunction(reward, run=run, **settings)


class _RewardFunction:
    """It pickles without its models, which the other process opens for itself."""

    _writer: TrlModel | None = None

    def __init__(self, reward: RewardSpec, **settings: Any) -> None:
        self._settings: dict[str, Any] = settings | {"reward": parse_terms(reward)}
        self.__name__ = "+".join(term.name for term in self._mix.terms)  # TRL logs it under this name

    @cached_property
    def _mix(self) -> Mix:
        return open_mix(**self._settings)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_mix", "_writer")}

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        completion_ids: Any = None,
        trainer_state: Any = None,
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        mix = self._mix
        columns = {name: column for name, column in columns.items() if _has_length(column, len(prompts))}
        if "reference" in columns:
            columns["reference"] = [_reply(r)[-1]["content"] if _is_chat(r) else r for r in columns["reference"]]
        # TRL's decoding drops the marks of reasoning, and this method is all that it passes of the trainer.
        trainer = getattr(log_metric, "__self__", None)
        if self._writer is None or self._writer.trainer is not trainer:
            self._writer = TrlModel(trainer) if hasattr(trainer, "eos_token_ids") else None
        written = [[]] * len(prompts) if completion_ids is None else completion_ids
        dialogues, thoughts = [], []
        for row, (prompt, completion, ids) in enumerate(zip(prompts, completions, written, strict=True)):
            thought, said = self._parted(prompt, completion, ids)
            dialogues.append(
                Dialogue([*as_dialogue(prompt), *said], {name: cells[row] for name, cells in columns.items()})
            )
            thoughts.append(thought)
        cut = [*map(self._writer.is_cut, written)] if self._writer else None
        mix.training.begin(getattr(trainer_state, "global_step", 0), getattr(trainer_state, "max_steps", 0) or 1)
        total, terms = mix.score(mix.episodes(dialogues, completion_ids, thoughts=thoughts, cut=cut))
        means = {f"reward/{name}": float(values.nanmean()) for name, values in terms.items() if len(terms) > 1}
        if log_metric:
            for name, mean in (means | mix.training.figures()).items():
                log_metric(name, mean)
        return [None if math.isnan(value) else value for value in total.tolist()]

    def _parted(self, prompt: Any, completion: Any, ids: Sequence[int]) -> tuple[str, list[dict[str, Any]]]:
        """A completion's reasoning, and its messages without that. One that TRL has parsed has the two apart."""
        messages = completion if _is_chat(completion) else [{"role": "assistant", "content": completion or ""}]
        thoughts = [message.get(key) for message in messages for key in _REASONING]
        if self._writer and len(messages) == 1 and not any([*thoughts, messages[0].get("tool_calls")]):
            prompt_ids = self._writer.prompt(prompt if isinstance(prompt, str) else as_dialogue(prompt))
            thought, reply = self._writer.template.split(prompt_ids, ids)
            if thought:
                return thought, _reply(reply)
        said = as_dialogue(messages, "A completion")
        for message in said:
            if message["role"] == "assistant":
                thought, message["content"] = split_thought(message["content"])
                thoughts.append(thought)
        return "\n".join(filter(None, thoughts)), _reply(said)


def _has_length(column: Any, length: int) -> bool:
    return hasattr(column, "__len__") and not isinstance(column, str | dict) and len(column) == length


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _reply(completion: Any) -> list[dict[str, Any]]:
    """A completion's messages, up to the last in which the assistant says something. Tools may have spoken since."""
    if isinstance(completion, str) or not completion:
        return [{"role": "assistant", "content": completion or ""}]
    messages = list(as_dialogue(completion, "A completion"))
    while messages and not (messages[-1]["role"] == "assistant" and messages[-1]["content"]):
        messages.pop()
    return messages or _reply("")


def from_trl(reward_func: Callable[..., Any], conversational: bool = False) -> Reward:
    """A Dialogym reward. With `conversational`, prompts and completions are lists of chat messages.

    As in TRL, None counts as 0 beside another reward's number, and leaves an episode unscored if there is none.
    The completions have no reasoning in their text. A chat message has it under `reasoning_content`.
    """
    parameters = inspect.signature(reward_func).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def reward(episodes: Episodes) -> list[float | None]:
        prompts: Sequence[Any] = episodes.queries
        completions: Sequence[Any] = episodes.responses
        if conversational:
            dialogues = episodes.dialogues
            prompts = [messages[:-1] for messages in dialogues]
            completions = [
                [messages[-1] | ({"reasoning_content": thought} if thought else {})]
                for messages, thought in zip(dialogues, episodes.thoughts, strict=True)
            ]
        arguments = {
            **episodes.extras,
            **({"reference": _References(episodes)} if episodes.has("references") else {}),
            "prompts": prompts,
            "completions": completions,
            "completion_ids": episodes.response_ids,
            "trainer_state": _trainer_state(episodes.training),
            "log_metric": episodes.training.log,
            "log_extra": lambda column, values: None,  # TRL's table of completions has no counterpart here
        }
        values = awaited(
            reward_func(**{name: arguments[name] for name in arguments if takes_all or name in parameters})
        )
        return list(values)

    reward.__name__ = name_of(reward_func)
    reward.may_abstain = True  # type: ignore[attr-defined]
    return reward


def _trainer_state(training: Training) -> SimpleNamespace:
    """The fields of transformers' `TrainerState` that have a meaning here. A whole run counts as one epoch."""
    return SimpleNamespace(
        global_step=training.step,
        max_steps=training.steps,
        epoch=training.step / training.steps,
        num_train_epochs=1,
        is_world_process_zero=not processes.rank(),
    )


class _References(Sequence[str]):
    """Counts as read only if the function looks at it, so that `audit` knows whether it does."""

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes

    def __len__(self) -> int:
        return len(self._episodes)

    def __getitem__(self, index: Any) -> Any:
        return self._episodes.references[index]
