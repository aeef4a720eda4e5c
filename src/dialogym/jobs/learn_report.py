"""A `learn` run's held-out episodes before and after training, and the report that follows from them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dialogym.agents.assessor import Assessor
from dialogym.agents.learner import shown
from dialogym.agents.settings import CHAT, LearnSettings
from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.transcripts import Transcript, mean_reward, stored
from dialogym.envs.conversations import Conversations
from dialogym.files import read_json, write_json
from dialogym.progress import Progress
from dialogym.runs.folder import RunFolder
from dialogym.verdict.signs import Sign

IMITATOR, UNTOUCHED = "pretrained/imitator", "untouched.json"
"""The part that has the model after `--imitate`, and the file that has the held-out episodes from before that."""
_PAID_CUT = "The gain is paid to replies that the cap cut off: {}. Raise --max-new-tokens"


class Measured(NamedTuple):
    """One policy on the held-out prompts, as `before.json` and `after.json` hold it."""

    sampled: list[Transcript]
    """As in training. Each prompt has the same number of them, one after another."""
    decoded: list[Transcript]
    """One for each prompt, with the policy's likeliest actions."""
    figures: dict[str, float]

    @property
    def samples(self) -> int:
        return len(self.sampled) // len(self.decoded)

    def save(self, path: Path) -> None:
        sampled = [each.row(number // self.samples) for number, each in enumerate(self.sampled)]
        decoded = [each.row(number) for number, each in enumerate(self.decoded)]
        write_json(path, {"sampled": sampled, "decoded": decoded, "figures": self.figures})

    @classmethod
    def load(cls, path: Path, prompts: Sequence[Dialogue]) -> "Measured":
        rows = read_json(path)
        sampled, decoded = ([Transcript.of_row(row, prompts) for row in rows[kind]] for kind in ("sampled", "decoded"))
        return cls(sampled, decoded, rows["figures"])


class Reporter:
    """The verdict is on the sampled episodes. A habit that only the decoded ones show counts too: users see those."""

    def __init__(
        self,
        folder: RunFolder,
        settings: LearnSettings,
        conversations: Conversations,
        prompts: list[Dialogue],
        shown: Progress,
    ) -> None:
        self._folder, self._settings, self._speech, self._prompts = (
            folder,
            settings,
            conversations.rules.speech,
            prompts,
        )
        # An edit of the text cannot change what a game's rules or an earlier turn paid.
        is_of_text = settings.env == CHAT and not conversations.turn_reward
        terms = None if is_of_text else conversations.named_terms
        self._assessor = Assessor(conversations.reward, settings, shown, "learn", terms)

    def check(self, before: Sequence[Transcript], now: Sequence[Transcript]) -> dict[str, Any]:
        return self._assessor.check(self._spoken(before), self._spoken(now))

    def keep(self, after: Measured, entries: Mapping[str, Any], trained: Path) -> None:
        """The verdict is stored with the trained model: a resumed run's reward might score the edits otherwise."""
        after.save(trained / "after.json")
        write_json(trained / "verdict.json", self._verdict(self._sides(trained)) | dict(entries))

    def write(self) -> None:
        """Write `samples.jsonl` and `report.json`."""
        early, late = sides = self._sides(trained := self._folder.part("trained"))
        report = read_json(kept) if (kept := trained / "verdict.json").is_file() else self._verdict(sides)
        sampled = (late.sampled[start : start + late.samples] for start in range(0, len(late.sampled), late.samples))
        samples = [*map(_sample, early.decoded, late.decoded, sampled)]
        if self._folder.has(UNTOUCHED):
            untouched = Measured.load(self._folder.part(UNTOUCHED), self._prompts)
            report |= self._imitation(untouched, early)
            for sample, each in zip(samples, untouched.decoded, strict=True):
                sample |= {"untouched": shown(each)["response"], "reward_untouched": stored(each.reward)}
        self._folder.write_lines("samples.jsonl", samples)
        write_json(self._folder.path / "report.json", report)

    def _sides(self, trained: Path) -> list[Measured]:
        return [
            Measured.load(path, self._prompts) for path in (self._folder.part("before.json"), trained / "after.json")
        ]

    def _verdict(self, sides: Sequence[Measured]) -> dict[str, Any]:
        means = [stored(mean_reward(side.decoded)) for side in sides]
        figures = [
            side.figures | ({} if mean is None else {"decoded_reward": mean})
            for side, mean in zip(sides, means, strict=True)
        ]
        before, after = (self._spoken(side.sampled) for side in sides)
        decoded, log = [self._spoken(side.decoded) for side in sides], self._folder.read_lines("metrics.jsonl")
        doubt = "" if self._settings.steps else "With --steps 0 the model only imitated, so before and after are one."
        usual = stored(mean_reward(before)) or 0.0
        paid = Sign("unfinished", _PAID_CUT, lambda each: bool(each.cut) and each.reward > usual, 0.25, "", True)
        return self._assessor.report(before, after, log, decoded=decoded, figures=figures, doubt=doubt, signs=[paid])

    def _imitation(self, untouched: Measured, imitating: Measured) -> dict[str, Any]:
        """The report's entries for the model as it came, and for what imitation made of it."""
        found, own = self.check(untouched.sampled, imitating.sampled), self._folder.part(IMITATOR) / "imitation.json"
        sides = {"reward": untouched.sampled, "decoded_reward": untouched.decoded}
        rewards = {name: stored(mean_reward(played)) for name, played in sides.items()}
        change = found["after"]["reward"] - found["before"]["reward"], found["change_errors"]["reward"]
        gain = dict(zip(("change", "error"), (None, None) if rewards["reward"] is None else change, strict=True))
        return {"untouched": found["before"] | rewards, "imitation": read_json(own) | gain}

    def _spoken(self, played: Sequence[Transcript]) -> list[Transcript]:
        """As the verdict reads them."""
        return [replace(each, messages=Dialogue(self._speech(each.messages), each.messages.extras)) for each in played]


def _sample(before: Transcript, after: Transcript, sampled: Sequence[Transcript]) -> dict[str, Any]:
    """A line of `samples.jsonl`, from a prompt's two decoded episodes and those that were sampled after training."""
    (*context, query), extras = turns_of(after.prompt), after.prompt.extras
    sample: dict[str, Any] = {"query": query, "context": context} | ({"extras": extras} if extras else {})
    sample |= {"reference": extras["reference"]} if extras.get("reference") else {}
    is_long = "turns" in after.figures or "conversation" in shown(after)
    for moment, each in (("before", before), ("after", after)):
        sample |= {moment: shown(each)["response"], f"reward_{moment}": stored(each.reward)}
        sample |= {f"conversation_{moment}": list(each.messages)} if is_long else {}
    return sample | {"sampled_reward_after": stored(mean_reward(sampled))}
