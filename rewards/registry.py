"""The rewards that have names: the built-in ones, and those that other packages add by entry point."""

import difflib
from collections.abc import Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dialogym.errors import DialogymError
from dialogym.plugins import load_callable, made, parse_call
from dialogym.settings import RewardSettings, Settings

if TYPE_CHECKING:  # `--help` lists the rewards without importing torch
    from dialogym.rewards.episodes import Reward

ENTRY_POINTS = "dialogym.rewards"

BUILT_IN = {
    "critic": "the critic's share for the response against the human and a random one (Eq. 13)",
    "match": "the critic's raw score, which needs no reference",
    "bleu": "sentence BLEU against the reference, 0 to 1",
    "chrf": "character n-gram F-score against the reference, 0 to 1",
    "embedding": "cosine of the response's and the reference's word vectors",
    "mmi": "log-likelihood a token of the query given the response, by an inverse model",
    "fluency": "log-likelihood a token of the response, by a language model",
    "novelty": "how rare the response's words are among the training responses, 0 to 1",
    "repetition": "penalty: minus the share of the response's n-grams that are repeats",
    "length": "the response's tokens over --length-target, at most 1",
    "copy": "penalty: minus the share of the response copied from the query or the retrieved one",
    "keyword": "the share of the query's response weight that the response takes up, 0 to 1",
    "skeleton_f1": "F1 of the skeleton against the proxy skeleton, under response retrieval",
}
"""A line about each function in `built_in.py` that takes its arguments from the settings and a run."""
_WITHOUT_A_RUN = {
    "score": ("built_in:score", "the score that the environment gives a finished episode"),
    "classifier": (
        "classifier:ClassifierReward",
        'a Hugging Face classifier or reward model: classifier(model="NAME", label="POSITIVE")',
    ),
    "judge": ("judge:JudgeReward", 'any model\'s opinion, 0 to 1: judge(model="NAME", rubric="Is the reply kind?")'),
}
"""These are made from their own arguments, as a user's class is, and take nothing from a run."""


def known_rewards() -> dict[str, str]:
    """Each name with a line about it."""
    ours = BUILT_IN | {name: about for name, (_, about) in _WITHOUT_A_RUN.items()}
    points = entry_points(group=ENTRY_POINTS)
    return ours | {point.name: f"from {point.value}" for point in points if point.name not in BUILT_IN}


def own_settings(name: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The checked settings that a built-in's arguments stand for: `target` of `length` is `length_target`."""
    known = {key.removeprefix(f"{name}_"): key for key in RewardSettings.model_fields if key.startswith(f"{name}_")}
    chosen = {known.get(keyword, keyword): value for keyword, value in keywords.items()}
    for keyword in chosen.keys() - known.values():
        raise DialogymError(f"The reward {name} has no argument {keyword}. It takes {', '.join(known) or 'none'}.")
    return Settings.resolve(chosen).model_dump(include=set(chosen)) if chosen else {}


def load_reward(name: str) -> "Reward":
    """A reward that takes nothing from a run: `file.py:name`, `module:name`, an entry point, or a named model's."""
    name, keywords, arguments, _ = parse_call(name)
    if ":" in name:
        return load_callable(name + arguments, "reward")
    for point in entry_points(group=ENTRY_POINTS, name=name):
        return load_callable(f"{point.module}:{point.attr}{arguments}", "reward")
    if name in _WITHOUT_A_RUN:
        try:
            return made(resolve_name(f"dialogym.rewards.{_WITHOUT_A_RUN[name][0]}"), keywords)
        except DialogymError as error:
            raise DialogymError(f"The reward {name} cannot be made: {error}") from None
    known = list(known_rewards())
    guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, n=1))
    raise DialogymError(
        f"There is no reward called {name!r}.{guess} Choose from {', '.join(known)}, "
        "or give your own as file.py:name or module:name."
    )
