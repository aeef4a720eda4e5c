"""Weighted sums of rewards, each checked as it answers."""

import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dialogym.corpus.dialogues import Dialogue, as_dialogue, turns_of
from dialogym.errors import DialogymError
from dialogym.models.state import undone
from dialogym.plugins import NOT_STORED, describe_failure, name_of, parse_call, spec_of
from dialogym.policies.policy import awaited
from dialogym.progress import SILENT, Progress
from dialogym.rewards.built_in import RunModels
from dialogym.rewards.episodes import Episodes, MissingField, ModelReward, Reward, Training
from dialogym.rewards.registry import BUILT_IN, load_reward, own_settings

RewardSpec = str | Callable[..., Any] | Mapping[Any, float] | Sequence[Any]
"""`"name"`, `"name=weight"`, a callable, a `(reward, weight)` pair, a list of these, or a dict of weights."""
NO_TERMS: RewardSpec = []
"""A reward of 0, for the end of an episode that is paid by turn alone. Any other empty list is a mistake."""
_LARGEST = 1e100  # the squares of far larger rewards, which every standard error needs, overflow
_TRIAL_PROMPTS = 4
_ENOUGH = 8  # scored episodes in a batch that is kept for asking again
_SAMPLED = 2000  # texts, and characters of each
_STAND_IN = "That sounds good. Can you tell me more?"


@dataclass(frozen=True)
class Term:
    name: str
    """What logs and reports call it."""
    source: str
    """What loads it again: a built-in's name, `file.py:name` or `module:name`."""
    weight: float
    reward: Reward | None
    """None for a built-in that has not been given its models yet."""
    arguments: str = ""
    """What followed the source in its name, such as `(word='great')`."""

    @property
    def spec(self) -> str:
        return self.source + self.arguments + ("" if self.weight == 1 else f"={self.weight!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process can load a user's file, but cannot import it by a module's name.
        if ".py:" in self.source:
            return _loaded_term, (self.name, self.source, self.weight, self.arguments)
        return Term, (self.name, self.source, self.weight, self.reward, self.arguments)


def _loaded_term(name: str, source: str, weight: float, arguments: str) -> Term:
    return Term(name, source, weight, load_reward(source + arguments), arguments)


class Scores(NamedTuple):
    total: Tensor
    """The weighted sum: float64 [episodes]. NaN where a term with a weight gave None."""
    terms: dict[str, Tensor]
    """Each term before its weight, with NaN where it gave None."""


def parse_terms(spec: RewardSpec) -> list[Term]:
    """Check names and weights and load users' code. This is quick: no model is opened."""
    items = list(spec.items()) if isinstance(spec, Mapping) else spec
    if not isinstance(items, list | tuple) or _is_weighted(items):
        items = [items]
    if not items:
        raise DialogymError("The list of rewards is empty. Give at least one, such as critic.")
    terms: dict[str, Term] = {}
    for term in map(_parse_term, items):
        name = term.name if term.name not in terms else f"{term.name}_{len(terms) + 1}"
        terms[name] = replace(term, name=name)
    return list(terms.values())


def trains_on(terms: Sequence[Term], *sources: str) -> bool:
    return any(term.weight and term.source in sources for term in terms)


def _is_weighted(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | float)


def _parse_term(item: Any) -> Term:
    if isinstance(item, Term):
        return item
    reward, weight = item if _is_weighted(item) else (item, 1.0)
    arguments, keywords = "", dict[str, Any]()
    if isinstance(reward, str):
        reward, keywords, arguments, rest = parse_call(reward)
        if rest:
            weight = rest.removeprefix("=")
        elif "=" in reward.rpartition(":")[2]:
            reward, _, weight = reward.rpartition("=")
    try:
        number = float(weight)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise DialogymError(f"The weight of the reward {reward} is {weight!r}. Write a number, as in {reward}=0.5.")
    if isinstance(reward, str):
        source = reward.strip()
        if source in BUILT_IN:
            own_settings(source, keywords)
            return Term(source, source, number, None, arguments)
        return _loaded_term(source.rpartition(":")[2], source, number, arguments)
    if not callable(reward):
        raise DialogymError(f"A reward is a name or a callable, not {reward!r}.")
    reward = reward() if isinstance(reward, type) else reward
    source = spec_of(reward).removesuffix(NOT_STORED)
    return Term(name_of(reward), source, number, reward, spec_of(reward).removeprefix(source))


class Mix:
    """The sum of some rewards. A term of weight 0 is computed and shown, and adds nothing."""

    def __init__(self, spec: RewardSpec, device: Any = None, **options: Any) -> None:
        """`options` are the rewards' settings, such as `critic` or `length_target`, a `run` and a `progress`.

        Built-in rewards that need models take those of the `run`, by default the starter weights, and open them on
        `device`. A caller that has a run's `Resources` open already passes those in place of the device, and
        another mix's `models` serve there too.
        """
        self.models = device if isinstance(device, RunModels) else RunModels(device, **options)
        self.terms = []
        for term in [] if spec is NO_TERMS else parse_terms(spec):
            if term.reward is None:
                settings = own_settings(term.source, parse_call(term.source + term.arguments).keywords)
                term = replace(term, reward=self.models.bind(term.source, settings))
            elif isinstance(term.reward, ModelReward):
                term.reward.open(self.models.device)
            self.terms.append(term)
        self.fields_read: dict[str, set[str]] = {term.name: set() for term in self.terms}
        """What each term has been seen to read."""
        self.columns: list[str] = []
        """Those of all the prompts, so that a reward finds each in `extras` whichever prompts its batch has."""
        self.training = Training()
        self.watch: Watch | None = None

    def keep_watch(self) -> None:
        """For a training run, which must stop when a reward no longer answers."""
        self.watch = Watch()

    def __call__(self, episodes: Episodes) -> Tensor:
        return self.score(episodes).total

    def episodes(
        self,
        dialogues: Sequence[Dialogue] | None = None,
        response_ids: Sequence[Sequence[int]] | None = None,
        **fields: Any,
    ) -> Episodes:
        """Of dialogues that end with the reply to score. The arguments are those of `Episodes`.

        If a reward asks for random responses or for `tokens`, those come from the corpus of the built-in rewards.
        """
        episodes: Episodes = Episodes(
            tokenizer=lambda: self.models.resources.vocabulary,
            dialogues=dialogues,
            response_ids=response_ids,
            **{"random_responses": lambda: self.models.random_responses(episodes.queries), **fields},
        )
        return episodes

    def score(self, episodes: Episodes, device: torch.device | str = "cpu") -> Scores:
        if not self.terms:
            return Scores(torch.zeros(len(episodes), dtype=torch.float64, device=device), {})
        scores = self._score(episodes, device)
        if self.watch:
            silent = (term.name for term in self.terms if term.weight and scores.terms[term.name].isnan().any())
            self.watch.see(episodes, scores.total, self._score_again, " and ".join(silent))
        return scores

    def _score_again(self, episodes: Episodes) -> Tensor:
        with undone([*self.stateful().values(), self.training]):
            return self._score(episodes, "cpu").total

    @torch.no_grad()
    def _score(self, episodes: Episodes, device: torch.device | str) -> Scores:
        terms = {}
        episodes.expect_columns(self.columns)
        episodes.training = self.training
        for term in self.terms:
            episodes.fields_read.clear()
            terms[term.name] = _checked(term, episodes).to(device)
            if (largest := float(terms[term.name].nan_to_num().abs().sum()) * max(abs(term.weight), 1)) > _LARGEST:
                raise DialogymError(
                    f"The reward {term.source} gives numbers near {largest / len(episodes):.0e}, which are too large "
                    "to compute with. Scale the reward down, or take its logarithm."
                )
            self.fields_read[term.name] |= episodes.fields_read
        return Scores(self.weigh(terms), terms)

    def stateful(self, kind: str = "reward") -> dict[str, Any]:
        """A user's own rewards, by their names in a checkpoint."""
        return {f"{kind}/{term.name}": term.reward for term in self.terms if term.source not in BUILT_IN}

    def weigh(self, terms: Mapping[str, Tensor]) -> Tensor:
        """A term that `may_abstain`, as TRL's functions do, leaves an episode unscored only if no other scores it."""
        parts, silent = [], []
        for term in self.terms:
            values, may_abstain = terms[term.name], getattr(term.reward, "may_abstain", False)
            parts.append(term.weight * (values if term.weight and not may_abstain else values.nan_to_num()))
            silent += [values.isnan()] if term.weight or may_abstain else []
        total = torch.stack(parts).sum(0)
        return total.masked_fill(torch.stack(silent).all(0), math.nan) if silent else total

    def note_unknown_words(self, texts: Sequence[str], name: str, progress: Progress) -> None:
        """Warn if a built-in's models know too few of the texts' words. A long list is sampled evenly."""
        given = (getattr(term.reward, "keywords", {}) for term in self.terms if term.source in BUILT_IN)
        vocabularies = (own.get("vocabulary", getattr(own.get("critic"), "vocabulary", None)) for own in given)
        sample = [text[:_SAMPLED] for text in texts[:: len(texts) // _SAMPLED + 1]]
        notes = (words.unknown_note(sample, name) for words in vocabularies if words is not None)
        if note := next(filter(None, notes), None):
            progress.note(note)


class Watch:
    """Tells a reward that has stopped answering from one that applies to only some episodes.

    Both give None, and one batch cannot tell them apart: all its prompts may be of another task. So after a batch that
    is mostly unscored, the reward is asked again about episodes that it has scored before.
    """

    def __init__(self) -> None:
        self._known: tuple[Episodes, Tensor] | None = None
        self._seen = self._scored = 0
        self._has_asked = False

    @property
    def has_scored(self) -> bool:
        return bool(self._scored)

    def see(self, episodes: Episodes, totals: Tensor, score_again: Callable[[Episodes], Tensor], name: str) -> None:
        """Raise if the reward called `name` no longer scores what it did."""
        scored = ~totals.isnan().cpu()
        count = int(scored.sum())
        # A reward that seldom applies is not asked twice in every step.
        usual = self._scored / self._seen if self._has_asked else 1.0
        if self._known and count < len(scored) * usual / 2:
            earlier, were_scored = self._known
            self._has_asked = True
            if score_again(earlier).isnan().cpu()[were_scored].double().mean() >= 0.5:
                raise DialogymError(
                    f"The reward {name} gave None for {len(scored) - count} of {len(scored)} episodes, and now does so "
                    "for ones that it scored earlier. If it asks a judge or a server, see why that gives no answer."
                )
        self._seen, self._scored = self._seen + len(scored), self._scored + count
        if count >= min(_ENOUGH, int(self._known[1].sum()) if self._known else 1):
            self._known = episodes, scored


def open_mix(progress: Progress = SILENT, reward: RewardSpec = "critic", **options: Any) -> Mix:
    """The mix of a command that only scores, which must then have a term that counts."""
    terms = parse_terms(reward)
    if not any(term.weight for term in terms):
        raise DialogymError("Every reward has weight 0, so their sum says nothing. Give one a weight.")
    return Mix(terms, progress=progress, **options)


def try_reward(mix: Mix, prompts: Sequence[Dialogue], progress: Progress = SILENT, own: bool = True) -> None:
    """Score stand-in replies to a few of the prompts, so that a faulty reward fails before anything slow.

    Give all the prompts, held-out ones too: one that lacks a reference is among those tried, and `mix` learns their
    columns. Without `own`, only the built-in rewards are tried, and the user's code is not called.
    """
    prompts = [as_dialogue(prompt) for prompt in prompts]
    mix.columns = list(dict.fromkeys([*mix.columns, *(name for prompt in prompts for name in prompt.extras)]))
    if not own:
        if not (built_in := [term for term in mix.terms if term.source in BUILT_IN]):
            return
        mix = Mix(built_in, mix.models)
    lacking = [prompt for prompt in prompts if not isinstance(prompt.extras.get("reference"), str)]
    tried = [*lacking[:1], *prompts[:_TRIAL_PROMPTS]][:_TRIAL_PROMPTS]
    answered = [Dialogue([*prompt, {"role": "assistant", "content": _STAND_IN}], prompt.extras) for prompt in tried]
    try:
        mix.score(mix.episodes(answered))
    except MissingField as error:
        if error.field == "references":
            advice = (
                f" {len(lacking):,} of the {len(prompts):,} prompts have none, such as "
                f'{"".join(turns_of(lacking[0])[-1:])!r:.60}. Give each a "reference" column, '
                "or use a reward that needs none, such as match, classifier or judge."
            )
        else:
            advice = "" if isinstance(error, KeyError) else " Only the cascade's episodes have that."
        raise MissingField(error.field, f"{error}{advice}") from error
    except DialogymError as error:
        # A reward that looks replies up cannot know this one. If it fails on real ones too, that is reported then.
        cause = error.__cause__
        if isinstance(cause, DialogymError) or not (isinstance(cause, LookupError) or _STAND_IN in str(cause)):
            raise
    mix.note_unknown_words([turn for prompt in prompts for turn in turns_of(prompt)], "the prompts", progress)


async def _without_gradients(answer: Awaitable[Any]) -> Any:
    with torch.no_grad():  # it is awaited in another thread, which has its own mode
        return await answer


def _checked(term: Term, episodes: Episodes) -> Tensor:
    assert term.reward is not None
    try:
        answer: Any = term.reward(episodes)
        if inspect.isawaitable(answer):
            answer = awaited(_without_gradients(answer))
    except MissingField as error:
        raise type(error)(error.field, f"The reward {term.source} cannot be computed: {error}.") from error
    except DialogymError as error:
        raise DialogymError(f"The reward {term.source} failed: {error}") from error
    except (Exception, SystemExit) as error:
        raise DialogymError(f"The reward {term.source} raised {describe_failure(error)}.") from error

    wanted = f"It must return a finite number, or else None, for each of the {len(episodes)} episodes."
    unscored = []
    if isinstance(answer, list | tuple) or (isinstance(answer, np.ndarray) and answer.dtype == object and answer.ndim):
        unscored = [number for number, value in enumerate(answer) if value is None]
        answer = [0.0 if value is None else value for value in answer]
    try:
        if isinstance(answer, Tensor):
            values = answer.detach().double().clone()
        else:
            values = torch.from_numpy(np.asarray(answer).astype(np.float64, casting="same_kind"))
    except (TypeError, ValueError, RuntimeError):
        raise DialogymError(f"The reward {term.source} returned {answer!r:.80}. {wanted}") from None
    if values.shape != (len(episodes),):
        got = {0: "a single number", 1: f"{values.numel()} numbers"}.get(values.ndim, f"shape {tuple(values.shape)}")
        raise DialogymError(f"The reward {term.source} returned {got}. {wanted}")
    if not values.isfinite().all():
        first = int((~values.isfinite()).nonzero()[0])
        value = "NaN" if values[first].isnan() else float(values[first])
        raise DialogymError(
            f"The reward {term.source} returned {value} for the response {episodes.responses[first]!r:.80}. {wanted}"
        )
    if unscored:
        values[unscored] = math.nan
    return values
