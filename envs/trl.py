"""The text environments as a `rollout_func` for TRL's `GRPOTrainer`."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dialogym.corpus.dialogues import Dialogue, Message
from dialogym.corpus.tool_calls import last_results
from dialogym.corpus.transcripts import Transcript, Turn, by_name, stored
from dialogym.envs.rollout import Player, rollout
from dialogym.envs.text import TextTask
from dialogym.errors import DialogymError, import_extra
from dialogym.models.trl import TrlModel

_MARK = "DIALOGYM-TURN"


class TrlEnvironment:
    """Gives a `GRPOTrainer` its `train_dataset`, `rollout_func` and `reward_funcs`.

    `TrlEnvironment("dialogym/Chat-v0", prompts=..., turns=3)` takes that environment's keywords, and a `Scenario`
    may stand in place of the id. The trainer's `max_completion_length` is the limit of each turn.
    """

    def __init__(self, env_id: Any, **arguments: Any) -> None:
        self.task = TextTask(1, env_id, **arguments)
        self.task.conversations.try_partner(self.task.prompts)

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
        examples = [prompt[-1]["example"] for prompt in prompts]
        # A prompt's samples share their seed, so that they differ by what the agent says and not by the partner's luck.
        rngs = (np.random.default_rng([trainer.args.seed, trainer.state.global_step, number]) for number in examples)
        starts, seeds = [self.task.prompts[number] for number in examples], [int(rng.integers(2**63)) for rng in rngs]
        with writer.unwrapped() as model:
            player = _TrlPlayer(writer, model)
            if (longest := max(len(writer.prompt(start)) for start in starts)) > player.room:
                raise DialogymError(
                    f"A prompt has {longest} tokens, and the model has room for {player.room} before a turn. "
                    "Shorten it, or lower max_completion_length."
                )
            played = rollout(player, self.task.conversations, starts, seeds)
        rows = [player.sequence(each) | {"episode_reward": stored(each.reward)} for each in played]
        figures = {name: values.tolist() for name, values in by_name(each.figures for each in played).items()}
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        return figures | columns | {"messages": [list(each.messages) for each in played]}


class _TrlPlayer(Player):
    """Extends each episode by ids. Encoding the whole dialogue again would not give the ids that were sampled."""

    def __init__(self, writer: TrlModel, model: Any) -> None:
        super().__init__(model)
        context = getattr(model.config.get_text_config(), "max_position_embeddings", np.inf)
        self._writer, self.room = writer, context - writer.sampling["max_new_tokens"]

    def fits(self, dialogue: Dialogue, earlier: Sequence[Turn]) -> bool:
        return len(self._prompt(dialogue, earlier)) <= self.room

    def write(self, dialogues: list[Dialogue], seeds: list[int], earlier: list[list[Turn]]) -> list[Turn]:
        writer, prompts = self._writer, [*map(self._prompt, dialogues, earlier)]
        chances, turns = _Chances(writer.sampling["temperature"]), []
        written = writer.write(self.policy, prompts, logits_processor=[chances])
        for prompt, ids, log_probabilities in zip(prompts, written, chances.of(written), strict=True):
            thought, text = writer.template.split(prompt, ids)
            turns.append(Turn(prompt, ids, log_probabilities, text, writer.is_cut(ids), thought))
        return turns

    def sequence(self, transcript: Transcript) -> dict[str, Any]:
        """An episode as one prompt and one completion."""
        if turns := transcript.turns:
            prompt, ids = turns[0].prompt, turns[-1].prompt + turns[-1].ids
        else:  # the partner spoke first and left no room, and TRL wants some completion
            prompt = self._writer.prompt(transcript.prompt)
            ids = prompt + self._writer.ends[:1]
        chances, is_own = [0.0] * len(ids), [0] * len(ids)
        for turn in turns:
            own = slice(len(turn.prompt), len(turn.prompt) + len(turn.ids))
            chances[own], is_own[own] = turn.log_probabilities, [1] * len(turn.ids)
        after: dict[str, Sequence[float]] = {"completion_ids": ids, "logprobs": chances, "env_mask": is_own}
        return {"prompt_ids": prompt} | {name: values[len(prompt) :] for name, values in after.items()}

    def _prompt(self, dialogue: Dialogue, earlier: Sequence[Turn]) -> list[int]:
        """After the last turn's ids comes what the template puts between two turns: an end, and the answer to it."""
        writer = self._writer
        if not earlier:
            return writer.prompt(dialogue)
        said = earlier[-1].prompt + earlier[-1].ids
        whole = writer.template.rendered(_marked(dialogue))
        ids = writer.tokenizer.encode(whole.partition(_MARK)[2], add_special_tokens=False)
        if dialogue[-1]["role"] == "tool":  # the model has closed its call itself
            ids = ids[next((place for place, token in enumerate(ids) if token in writer.ends), 0) :]
        return said + (ids[1:] if said[-1] in writer.ends and ids[:1] == said[-1:] else ids)


def _marked(dialogue: Dialogue) -> Dialogue:
    """A stand-in for the agent's last turn, which ends with a mark, and then the answer to that turn."""
    results = last_results(dialogue)
    turn: Message = {"role": "assistant", "content": _MARK}
    if results:
        *calls, last = dialogue[-len(results) - 1]["tool_calls"]
        last = last | {"function": last["function"] | {"arguments": json.dumps({"text": _MARK})}}
        turn |= {"content": "", "tool_calls": [*calls, last]}
    return Dialogue([{"role": "user", "content": "Hello."}, turn, *(results or dialogue[-1:])], dialogue.extras)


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
