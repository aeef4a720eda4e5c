"""Teaching a chat model example conversations, before any reward. In those, `"weight": 0` marks a turn to skip."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dialogym.agents.settings import LearnSettings
from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.prompts import folded
from dialogym.corpus.records import read_rows
from dialogym.corpus.rows import PROMPT_COLUMNS, Row
from dialogym.corpus.sources import ENDINGS
from dialogym.corpus.tool_calls import TOOLS, as_text, tools_of
from dialogym.corpus.transcripts import Transcript, Turn
from dialogym.envs.conversations import Conversations
from dialogym.envs.rollout import SCRIPTS, check_partner, open_agent, play_held_out
from dialogym.envs.scenario import AGENT, END
from dialogym.errors import DialogymError
from dialogym.models.chat import ChatModel
from dialogym.models.devices import seed_stage
from dialogym.models.fitting import Batches, Best, fit
from dialogym.policies.policy import Policy
from dialogym.progress import Progress
from dialogym.rewards.mix import NO_TERMS, Mix

REFERENCE, LISTED = "reference", "<list>"
"""The prompts' own column as a source, and what a run's settings say of rows that were passed from Python."""
_BATCH, _TURNS = 8, 16  # conversations in a step, and the turns at which fewer are enough
_TEACHERS_TOKENS = 256  # the least cap: a reply that was cut off is no example


def is_data(source: Any) -> bool:
    """Whether it holds conversations, and does not name a policy or a column."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Iterable) and not (isinstance(source, Policy) or callable(source))
    if source in (REFERENCE, *SCRIPTS):
        return False
    if os.path.isdir(path := Path(source).expanduser()):
        return not any((path / name).exists() for name in ("run.json", "config.json", "adapter_config.json"))
    return source == LISTED or path.suffix.lower() in ENDINGS or (os.path.exists(path) and path.suffix != ".py")


def examples_from(
    source: Any,
    games: Conversations,
    train: Sequence[Dialogue],
    held_out: Sequence[Dialogue],
    settings: LearnSettings,
    progress: Progress,
) -> tuple[list[Dialogue], list[Dialogue]]:
    """The conversations to learn from, and others for validation. They are no more than the steps can use."""
    rng = seed_stage(settings.seed, "examples", same_in_all=True)
    most = _BATCH * settings.imitation_steps + settings.check_queries

    def some(given: Sequence[Dialogue]) -> list[Dialogue]:
        return [given[number] for number in rng.permutation(len(given))[:most]]

    if is_data(source):
        read = [*_read(source, settings.system_prompt or games.rules.system)]
        found = _without_held_out(read, train, held_out)
        _note_left_out(len(read) - len(found), "their prompts are held out", progress)
    elif source == REFERENCE:
        said = ((each, each.extras[REFERENCE]) for each in train if isinstance(each.extras.get(REFERENCE), str))
        found = [_example(Transcript.of_reply(prompt, reply).messages, len(prompt)) for prompt, reply in said]
    else:
        found = _played(source, games, some(train), settings, progress)
    if len(examples := some([each for each in found if _lessons(each)])) < 2:
        raise DialogymError(
            f"Imitation takes 2 or more conversations with a whole reply, and --imitate gives {len(examples)} that are "
            'not held out. Give a file with "messages", or with "prompt" and "response"; prompts with a "reference"; '
            "or a policy that finishes its replies."
        )
    alike = defaultdict(list)
    for each in examples:
        each.extras = {TOOLS: tools} if (tools := tools_of(each) or games.rules.toolbox.schemas()) else {}
        alike[folded("".join(turns_of(each)[:1]))].append(each)
    # Conversations that open alike stay on one side, unless that opening is a greeting which many share.
    groups = [*alike.values()] if max(map(len, alike.values())) <= len(examples) / 4 else [[each] for each in examples]
    validation: list[Dialogue] = []
    while len(validation) < min(math.ceil(len(examples) / 8), settings.check_queries):
        validation += groups.pop()
    return [each for group in groups for each in group], validation[: settings.check_queries]


def _note_left_out(count: int, reason: str, progress: Progress) -> None:
    if count:
        progress.note(f"Left {count:,} conversations out of imitation: {reason}.")


def _example(talk: Dialogue, given: int) -> Dialogue:
    """The first `given` messages are its prompt."""
    prompt = [each | {"weight": 0} if each["role"] == "assistant" else each for each in talk[:given]]
    return Dialogue(prompt + talk[given:], talk.extras)


def _lessons(example: Dialogue) -> list[int]:
    """The places of the turns to learn. One that opens a conversation answers nothing."""
    own = (n for n, each in enumerate(example) if n and each["role"] == "assistant" and each.get("weight", 1))
    return [place for place in own if as_text(example[place]).strip()]


def _read(source: Any, system_prompt: str) -> Iterator[Dialogue]:
    for place, record in read_rows(source, PROMPT_COLUMNS, True):
        row = Row(place, record if isinstance(record, Mapping) else {"messages": record})
        if (thread := row.thread()) and not (len(thread) % 2 or thread[-1].speaker):
            thread[-1].role = thread[-1].role or "assistant"  # bare texts begin with the user's
        example = Dialogue(row.chat(thread), {TOOLS: row.values.get(TOOLS)})
        for message, read in zip(reversed(example), reversed(thread), strict=False):
            message |= {"weight": 0} if message["role"] == "assistant" and (read.is_context or not read.is_good) else {}
            try:
                as_text(message)
            except (AttributeError, LookupError, TypeError, ValueError):
                form = '[{"function": {"name": ..., "arguments": ...}}]'
                raise DialogymError(f"{place}: expected tool_calls in OpenAI's form, {form}.") from None
        if system_prompt and all(message["role"] != "system" for message in example):
            example.insert(0, {"role": "system", "content": system_prompt})
        yield example


def _without_held_out(read: list[Dialogue], train: Sequence[Dialogue], held_out: Sequence[Dialogue]) -> list[Dialogue]:
    """Less those that begin with a held-out prompt, or begin as one does and no training prompt does."""

    def wholes(dialogues: Sequence[Dialogue]) -> set[tuple[str, ...]]:
        """With the system message too, since prompts may differ in that alone."""
        forms = (texts for each in dialogues for texts in (turns_of(each), [message["content"] for message in each]))
        return {tuple(map(folded, texts)) for texts in forms}

    def starts(dialogues: Sequence[Dialogue]) -> set[tuple[str, ...]]:
        return {texts[:end] for texts in wholes(dialogues) for end in range(1, len(texts) + 1)}

    unseen = (wholes(held_out) - wholes(train)) | (starts(held_out) - starts(train))
    return [each for each in read if unseen.isdisjoint(starts([each]))]


def _played(
    source: Any, games: Conversations, prompts: list[Dialogue], settings: LearnSettings, progress: Progress
) -> list[Dialogue]:
    """No reward is asked. An episode that a cap cut, or in which the partner failed, is left out."""
    given = settings.device, max(settings.max_new_tokens, _TEACHERS_TOKENS), settings.temperature
    teacher = open_agent(source, games.make, *given)
    unpaid = Conversations(games.make, Mix(NO_TERMS, games.reward.models), None, games.partner, games.turns)
    progress.start("Play the examples", len(prompts))
    check_partner(played := play_held_out(teacher, unpaid, prompts, 1, settings.seed, progress))
    whole = [each for each in played if not (each.cut or each.partner_error)]
    _note_left_out(len(played) - len(whole), "they were cut off", progress)
    for each in whole:
        if each.ending == AGENT and "tool_calls" not in each.messages[-1]:  # the environment has taken the mark off
            each.messages[-1]["content"] += f" {END}"
    return [_example(each.messages, len(each.prompt)) for each in whole]


def imitate(
    policy: ChatModel, train: list[Dialogue], validation: list[Dialogue], settings: LearnSettings, progress: Progress
) -> dict[str, Any]:
    """Leaves `policy` with the weights of the lowest validation loss, in nats for each token. Gives its figures."""

    def encoded(example: Dialogue) -> list[Turn]:
        turns = (policy.as_turn(Dialogue(example[: place + 1], example.extras)) for place in _lessons(example))
        return [turn for turn in turns if len(turn.prompt) + len(turn.ids) <= policy.context]

    talks = [*map(encoded, progress.track("Read the examples", train + validation, len(train + validation)))]
    learned, checked = [*filter(None, talks[: len(train)])], [*filter(None, talks[len(train) :])]
    if not (learned and checked):
        raise DialogymError(f"The examples are past the model's context of {policy.context:,} tokens. Shorten them.")
    _note_left_out(len(talks) - len(learned + checked), "they are past the model's context", progress)
    lengths = np.array([len(turn.ids) for talk in learned for turn in talk])
    if (share := np.mean(lengths > settings.max_new_tokens)) > 0.1:
        progress.note(
            f"Of the example replies, {share:.0%} are longer than --max-new-tokens {settings.max_new_tokens}, so the "
            f"model's own will be cut off. With {np.quantile(lengths, 0.95, method='higher')}, 95% of them would fit."
        )

    def loss_of(batch: list[list[Turn]]) -> Tensor:
        """All passes but the last make their gradient here, so that memory holds only one at a time."""
        tokens, read = sum(len(turn.ids) for talk in batch for turn in talk), sum(len(t[-1].prompt) for t in batch)
        # Conversations share fewer tokens than a prompt's samples do, so a pass takes a quarter as many.
        passes = min(math.ceil(max(4 * read / settings.micro_tokens, len(batch) / settings.micro_batch)), len(batch))
        loss = torch.zeros(())
        for first in range(passes):
            if loss.requires_grad:
                loss.backward()
            turns = [turn for talk in batch[first::passes] for turn in talk]
            loss = loss.detach() - policy.eval().rescore(turns)[0].sum() / tokens
        return loss

    policy.temperature, policy.checkpointing = 1.0, settings.checkpointing
    size = min(math.ceil(_TURNS * len(learned) / len(lengths)), _BATCH)
    draws = Batches(np.zeros(len(learned)), size, seed_stage(settings.seed, "imitate"))
    apart = max(settings.imitation_steps // 10, 4 * len(checked) // size)  # checks take an eighth of the time at most
    best = Best(every=max(min(apart, len(learned) // size), 1))
    fit(
        policy, lambda: loss_of([learned[number] for number in next(draws)]), draws,
        stage="Imitate", steps=settings.imitation_steps, rate=settings.imitation_rate, clip_norm=1.0, weight_decay=0.0,
        progress=progress, held_out_loss=lambda: loss_of(checked), best=best,
    )  # fmt: skip
    return {"conversations": len(learned), "step": best.step, "loss_before": best.first_loss, "loss": best.loss}
