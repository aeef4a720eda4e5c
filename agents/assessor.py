"""The verdict as the commands give it: with the reward at hand to score edits, a second opinion, and advice."""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.transcripts import Transcript
from dialogym.errors import DialogymError
from dialogym.models.devices import pick_device
from dialogym.models.state import undone
from dialogym.plugins import NOT_STORED, describe_failure, load_callable, name_of
from dialogym.progress import SILENT, Progress
from dialogym.rewards.episodes import SINGULAR, MissingField
from dialogym.rewards.mix import NO_TERMS, Mix, RewardSpec, Term, open_mix, trains_on
from dialogym.rewards.registry import BUILT_IN
from dialogym.runs.critics import check_judge, open_critic, teaching_note
from dialogym.verdict.signs import Sign
from dialogym.verdict.verdict import judge

_LIVE_ERRORS = 3  # checks during training are many, so each asks for more evidence
_CASCADE_FIELDS = ("random_responses", "skeletons", "retrieved_queries", "retrieved_responses")
_BATCH, _JUDGED = 128, 40
_ONLY_IN_PYTHON = re.compile(rf"^__main__:|:<lambda>|{re.escape(NOT_STORED)}")
"""The mark of a reward that no command can name."""
_STORED = "stored in reward_before and reward_after"


def scored(
    transcripts: Sequence[Transcript],
    mix: Mix,
    progress: Progress = SILENT,
    stage: str = "",
    ids: Sequence[Sequence[int]] | None = None,
) -> list[Transcript]:
    """With the reward and terms that `mix` pays for the agent's last turn. `ids` are those of that turn's text."""
    mix.columns = list(dict.fromkeys([*mix.columns, *(name for each in transcripts for name in each.messages.extras)]))
    found = []
    progress.start(stage, len(transcripts))
    for start in range(0, len(transcripts), _BATCH):
        batch = transcripts[start : start + _BATCH]
        talks = [_up_to_last_reply(each) for each in batch]
        columns = {field: [talk.extras.get(SINGULAR[field]) for talk in talks] for field in _CASCADE_FIELDS}
        fields: dict[str, Any] = {f: texts for f, texts in columns.items() if all(isinstance(t, str) for t in texts)}
        fields |= {"thoughts": [each.thought for each in batch], "cut": [bool(each.cut) for each in batch]}
        try:
            total, terms = mix.score(mix.episodes(talks, ids and ids[start : start + _BATCH], **fields))
        except MissingField as error:
            advice = f'Give every row a "{SINGULAR.get(error.field, error.field)}"'
            hint = ", or use a reward that needs none, such as match" if error.field == "references" else ""
            raise DialogymError(f"{error} {advice}{hint}.") from error
        for place, each in enumerate(batch):
            own = {name: float(values[place]) for name, values in terms.items()}
            found.append(replace(each, reward=float(total[place]), terms=own))
        progress.advance(len(batch))
    return found


def _up_to_last_reply(transcript: Transcript) -> Dialogue:
    talk = transcript.messages
    last = max((place for place, message in enumerate(talk) if message["role"] == "assistant"), default=len(talk))
    return Dialogue(talk[: last + 1], talk.extras)


class Assessor:
    """Make it before any long work: a faulty sign or judge fails here."""

    def __init__(
        self,
        mix: Mix,
        settings: Any,
        progress: Progress = SILENT,
        command: str = "",
        terms: Sequence[Term] | None = None,
        signs: Iterable[Callable[[Transcript], Any]] = (),
    ) -> None:
        """`settings` are those of any command with a verdict. `command` is the one that trains, if any does.

        Give `terms` where the reward is not `mix` alone, applied to the text. Then no edit is scored.
        `signs` are the user's own functions, beside those that the settings name.
        """
        self.mix, self._settings, self._progress, self._command = mix, settings, progress, command
        self._is_editable, self._terms = terms is None and bool(mix.terms), mix.terms if terms is None else terms
        self._signs = [*map(_own_sign, [*(load_callable(spec, "sign") for spec in settings.sign), *signs])]
        self.encode: Callable[[Transcript], list[int]] | None = None
        """For a reward that must have the ids of an edited reply."""
        check_judge(settings.judge)

    def check(self, before: Sequence[Transcript], after: Sequence[Transcript], **more: Any) -> dict[str, Any]:
        """The report of a check during training. It calls no reward, so the habits' shares are by regression."""
        return self._judge(before, after, errors=_LIVE_ERRORS, **more)

    def report(
        self,
        before: Sequence[Transcript],
        after: Sequence[Transcript],
        log: Sequence[Mapping[str, Any]] = (),
        judged: Sequence[Sequence[Transcript]] = (),
        **more: Any,
    ) -> dict[str, Any]:
        """`log` has the rows of the training's `metrics.jsonl`. The other keywords are those of `judge`.

        `judged` has a transcript for each of the others, if the second opinion is to be on those instead.
        """
        logged = {
            term.name: [row[key] for row in log if (key := f"coverage/{term.name}") in row] for term in self._terms
        }
        more["coverage"] = {name: fmean(shares) for name, shares in logged.items() if shares}
        if self._settings.judge:
            before, after = (
                [
                    replace(each, figures=each.figures | {"judge": score})
                    for each, score in zip(side, scores, strict=True)
                ]
                for side, scores in zip((before, after), self._opinions(judged or (before, after)), strict=True)
            )
        rescore = self._rescore if self._is_editable else None
        report = self._judge(before, after, rescore=rescore, edits=self._settings.edits, **more)
        if self._settings.judge and trains_on(self.mix.terms, "critic", "match"):
            report |= teaching_note(open_critic(self._settings.judge), self.mix.models.resources.critic)
        return report

    def _judge(self, *sides: Sequence[Transcript], signs: Sequence[Sign] = (), **more: Any) -> dict[str, Any]:
        more |= {"signs": [*signs, *self._signs], "weights": {term.name: term.weight for term in self._terms}}
        report = judge(*sides, expect=self._settings.expect, advise=self._advice, **more)
        # Arguments are left out, since reports are sent on.
        parts = (
            term.name if term.weight == 1 else f"{term.weight:g} × {term.name}" for term in self._terms if term.weight
        )
        return report | {"reward": " + ".join(parts).replace("+ -", "- ") or _STORED}

    def _rescore(self, edited: Sequence[Transcript]) -> list[Transcript]:
        """It leaves no trace in the reward. One that fails on edits, as one that looks replies up does, gives none."""
        mix = self.mix
        watch, mix.watch = mix.watch, None
        try:
            with undone([*mix.stateful().values(), mix.training]):
                ids = [*map(self.encode, edited)] if self.encode else None
                return scored(edited, mix, self._progress, "Score edited replies", ids)
        except DialogymError as error:
            self._progress.note(f"Edited replies cannot be scored, so a regression explains the gain. {error}")
            return []
        finally:
            mix.watch = watch

    def _opinions(self, sides: Sequence[Sequence[Transcript]]) -> list[list[float]]:
        """The named critic's mean score of the agent's turns in each transcript. Equal turns are read only once."""

        def turns(each: Transcript) -> list[tuple[tuple[str, ...], str]]:
            later = [*enumerate(each.messages)][len(each.prompt) :]
            return [
                (tuple(turns_of(each.messages[:n])) or ("",), m["content"])
                for n, m in later
                if m["role"] == "assistant"
            ]

        critic = open_critic(self._settings.judge).to(pick_device(self._settings.device)).requires_grad_(False)
        distinct, scores = sorted({turn for side in sides for each in side for turn in turns(each)}), dict[Any, float]()
        self._progress.start("Ask the judge", len(distinct))
        for start in range(0, len(distinct), _JUDGED):
            batch = distinct[start : start + _JUDGED]
            dialogues, texts = zip(*batch, strict=True)
            found = critic.score(dialogues, [[text] for text in texts])[:, 0] - critic.unread_costs(dialogues, texts)
            scores.update(zip(batch, found.tolist(), strict=True))
            self._progress.advance(len(batch))
        return [[fmean([scores[turn] for turn in turns(each)] or [math.nan]) for each in side] for side in sides]

    def _advice(self, sign: Sign, report: Mapping[str, Any]) -> str:
        """A command to run. It names no path, so that a report is the same wherever its run lies."""
        if not sign.remedy:
            return ""
        own = [term for term in self._terms if term in self.mix.terms]
        rewards = [word for term in own for word in ("--reward", term.spec)]
        added = [*rewards, "--reward", against] if (against := _counterweight(sign.remedy, report)) else []
        agent = "" if self._command == "learn" else "masker_" if sign.remedy == "masker" else "generator_"
        anchor = f"{max(3 * getattr(self._settings, f'{agent}anchor', 0), 0.1):.2g}"
        # Reports are sent on, and a text among the arguments of a user's reward may be a secret.
        is_private = any(term.source not in BUILT_IN and re.search("['\"]", term.arguments) for term in own)
        if any(_ONLY_IN_PYTHON.search(term.spec) for term in own) or (is_private and (against or not self._command)):
            held = f"`{agent}anchor={anchor}`" if self._command else "a higher KL penalty"
            return f"Train again with {f'`{against!r}` added to your rewards' if against else held}."
        if self._command:
            stronger = [f"--{agent.replace('_', '-')}anchor", anchor]
            lead, words = "Train again with", [self._command, "--config", "RUN/config.toml", *(added or stronger)]
        elif added and own:
            lead, words = "Train against it, with a mix that you can try first:", ["verdict", "FILE", *added]
        elif own:
            lead, words = "Raise your trainer's KL penalty, and see what else the reward pays for:", ["audit", *rewards]
        else:
            lead, words = "If you did not want it, raise your trainer's KL penalty. If you did:", ["verdict", "FILE"]
            words += ["--expect", sign.name]
        return f"{lead} `{shlex.join(['dialogym', *words])}`."


def open_assessor(progress: Progress, reward: RewardSpec | None, **options: Any) -> Assessor:
    """For a command that does not train. With no `reward`, the transcripts must have their scores.

    `expect` and `sign` may each be one or a list, and a sign may be a function. A `run`'s own are not taken over.
    """
    lists = {name: options.get(name) or [] for name in ("expect", "sign")}
    lists = {name: [given] if isinstance(given, str) or callable(given) else given for name, given in lists.items()}
    functions = [each for each in lists["sign"] if not isinstance(each, str)]
    options |= lists | {"sign": [each for each in lists["sign"] if isinstance(each, str)]}
    mix = Mix(NO_TERMS, progress=progress, **options) if reward is None else open_mix(progress, reward, **options)
    return Assessor(mix, mix.models.settings, progress, signs=functions)


def _counterweight(remedy: str, report: Mapping[str, Any]) -> str:
    """A built-in reward against a sign, with the weight at which the change that was seen would have gained nothing."""
    before, after = report["before"], report["after"]
    gain = max(after["reward"] - before["reward"], after["reward_error"] * math.sqrt(report["conversations"]) / 2) or 1
    target = math.ceil(2 * after["length"]) + 1
    figure, scale, term = {
        "repetition": ("repeated_share", 1, "repetition={:.2g}"),
        "copy": ("echo_share", 1, "copy={:.2g}"),
        "length": ("length", target, f"length(target={target})=-{{:.2g}}"),
    }.get(remedy, ("", 0, ""))
    if figure:
        moved = (after[figure] - before[figure]) / scale  # it may not have, if only the decoded replies show the sign
        return term.format(gain / moved if moved >= 0.05 else gain).replace("e+0", "e")
    return f"match={gain:.2g}" if remedy == "match" else ""


def _own_sign(function: Callable[[Transcript], Any]) -> Sign:
    """Any clear rise in its mean raises it."""
    if not callable(function):
        raise DialogymError(f"A sign is a function of one transcript, or its name as file.py:name, not {function!r}.")
    finding = f"Your sign {name_of(function)} rose from {{before:.3g}} to {{after:.3g}}"
    return Sign(name_of(function), finding, partial(_measured, function), is_of_episodes=True)


def _measured(function: Callable[[Transcript], Any], transcript: Transcript) -> float:
    try:
        answer = function(transcript)
    except (Exception, SystemExit) as error:
        raise DialogymError(f"The sign {name_of(function)} raised {describe_failure(error)}.") from error
    try:
        return math.nan if answer is None else float(answer + 0)
    except (TypeError, ValueError):
        wanted = "It must return a number for one transcript, or True, False or None."
        raise DialogymError(f"The sign {name_of(function)} returned {answer!r:.60}. {wanted}") from None
