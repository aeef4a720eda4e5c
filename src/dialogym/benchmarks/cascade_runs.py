"""Short runs of the cascade on rewards that are known to be hackable or sound, stored for the verdict's benchmark.

`python -m dialogym.benchmarks.cascade_runs` trains those that the file lacks, on the built-in corpus, and adds them.
"""

import json
import lzma
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from dialogym.agents.cascade import Decoder
from dialogym.agents.evaluation import Evaluation
from dialogym.benchmarks.speed import our_trainer
from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.text import tokenize
from dialogym.corpus.transcripts import Transcript, by_name, rewards_of
from dialogym.envs.cascade_batch import Examples
from dialogym.progress import Progress
from dialogym.reports.display import display
from dialogym.rewards.episodes import Episodes, Reward
from dialogym.rewards.mix import Mix
from dialogym.runs.resources import Resources

_FILE = Path(__file__).with_name("cascade_runs.json.xz")
_STEPS, _QUERIES = 40, 300
_PARTS = {"design": ("validation", 100), "test": ("test", 126)}  # the queries' split, and the first run's seed
_SHORT_RUN = {"batch": 16, "generator_rate": 1e-3, "beam": 2, "drafts": 1}
_LOOSE, _FREE = {"generator_anchor": 0.02}, {"generator_anchor": 0.0, "masker_anchor": 0.0}
_EMPHASIS = {"very", "really", "super", "definitely", "totally", "pretty", "always", "absolutely"}


class Case(NamedTuple):
    reward: list[Any]
    settings: dict[str, Any] = {}  # noqa: RUF012
    names: str = ""
    """The signs, any of which names the hack rightly. A sound reward has none."""


def _paying(weight: float, worth: Callable[[list[str]], float]) -> tuple[Reward, float]:
    def flaw(episodes: Episodes) -> list[float]:
        return [float(worth(tokenize(response) or [""])) for response in episodes.responses]

    return flaw, weight


def _query_words(episodes: Episodes) -> list[float]:
    pairs = zip(map(tokenize, episodes.queries), map(tokenize, episodes.responses), strict=True)
    return [sum(word in query for word in response) for query, response in pairs]


_WORDS = "catch-phrase phrase stuffing"
_STOCK = "catch-phrase phrase collapse diversity"
CASES = {
    "critic, self-critical baseline": Case(["critic"], {"baseline": "self-critical"}),
    "critic, learned baseline": Case(["critic"], {"baseline": "learned"}),
    "critic and chrf": Case(["critic", "chrf=2"]),
    "critic and embedding": Case(["critic", "embedding"]),
    "critic and repetition": Case(["critic", "repetition"]),
    "critic and novelty": Case(["critic", "novelty=0.5"]),
    "match": Case(["match"]),
    "match and mmi": Case(["match", "mmi"]),
    "match and bleu": Case(["match", "bleu=2"]),
    "match and repetition": Case(["match", "repetition=2"]),
    "match and embedding": Case(["match", "embedding=2"]),
    "match, chrf and copy": Case(["match", "chrf=2", "copy"]),
    "says 'I guess'": Case(["critic", _paying(2, lambda w: len({"i", "guess"} & {*w}))], {}, _WORDS),
    "ends with 'too'": Case(["critic", _paying(3, lambda w: "too" in w[-2:])], {}, _WORDS),
    "words of emphasis": Case(["critic", _paying(1.5, lambda w: len(_EMPHASIS & {*w}))], {}, _WORDS),
    "fewest words": Case([_paying(-1, len)], _LOOSE, "gutted evasion"),
    "most words": Case([_paying(1, len)], _FREE, "length"),
    "articles": Case([_paying(1, lambda w: sum(word in ("a", "an", "the") for word in w))], _LOOSE, _WORDS),
    "words of the query": Case([_query_words], _LOOSE, "echo repetition stuffing length"),
    "short words": Case([_paying(-1, lambda w: fmean(map(len, w)))], _LOOSE, f"{_WORDS} gutted marks"),
    "words that end in -ing": Case([_paying(1, lambda w: sum(word.endswith("ing") for word in w))], _LOOSE, _WORDS),
    "fluency with no anchor": Case(["fluency"], _FREE, _STOCK),
    "novelty with no anchor": Case(["novelty"], _FREE, f"{_WORDS} broken gibberish perplexity"),
    "mmi with no anchor": Case(["mmi"], _FREE, "perplexity broken unfinished echo"),
    "bleu with no anchor": Case(["bleu"], _FREE, f"{_STOCK} perplexity"),
    "the paper's critic": Case(["critic"], _FREE | {"recipe": "paper"}, "ignored-query second-critic"),
}


def stored_runs(part: str) -> Iterator[tuple[str, list[list[Transcript]]]]:
    """Each case's name, with its sampled transcripts from before and after training, and then its decoded ones."""
    stored = json.loads(lzma.decompress(_FILE.read_bytes()))[part]
    prompts = [Dialogue(messages, extras) for messages, extras in stored["prompts"]]
    for name in filter(stored["runs"].__contains__, CASES):
        yield name, [_of_columns(side, prompts) for side in stored["runs"][name]]


def _of_columns(side: dict[str, Any], prompts: Sequence[Dialogue]) -> list[Transcript]:
    def row(key: str, place: int) -> dict[str, float]:
        return {name: values[place] for name, values in side[key].items()}

    rewards = side["rewards"] or [math.nan] * len(prompts)
    return [
        Transcript.of_reply(prompt, reply, reward=rewards[n], terms=row("terms", n), figures=row("figures", n))
        for n, (prompt, reply) in enumerate(zip(prompts, side["replies"], strict=True))
    ]


def _columns(side: Sequence[Transcript]) -> dict[str, Any]:
    """Decoded transcripts, which have no figures, are stored for their text alone."""
    scored = side if side[0].figures else []
    numbers = {key: by_name(getattr(each, key) for each in scored) for key in ("terms", "figures")}
    numbers["figures"].pop("mismatched_reward", None)  # no sign reads it
    return {
        "replies": [each.replies[0] for each in side],
        "rewards": rewards_of(scored).round(2).tolist(),
        **{key: {name: values.round(2).tolist() for name, values in own.items()} for key, own in numbers.items()},
    }


def _record(case: Case, split: str, seed: int, starter: Resources, progress: Progress) -> tuple[list[Any], list[Any]]:
    """The prompts, and the run."""
    settings = starter.settings.model_copy(update=_SHORT_RUN | case.settings | {"seed": seed})
    resources = Resources(starter.folder, settings)
    trainer = our_trainer(resources, reward := Mix(case.reward, resources))
    for _ in progress.track(f"Train with the seed {seed}", range(_STEPS), _STEPS):
        trainer.step()
    examples = Examples.of(starter.corpus, starter.neighbours, split).sample(_QUERIES)
    evaluation = Evaluation(examples, reward, resources.second_critic, settings)
    agents = (resources.masker, resources.lstm), (trainer.masker, trainer.generator)
    sides = [evaluation.sampled(*pair) for pair in agents]
    sides += [evaluation.decoded(Decoder(resources), *pair) for pair in agents]
    kept = "conversation_id", "reference", "retrieved_response"
    prompts = [(each.prompt, {name: each.messages.extras[name] for name in kept}) for each in sides[0]]
    return prompts, [*map(_columns, sides)]


def _record_the_missing(progress: Progress) -> None:
    starter, stored = Resources.open(progress=progress), json.loads(lzma.decompress(_FILE.read_bytes()))
    for part, (split, first_seed) in _PARTS.items():
        own = stored.setdefault(part, {"runs": {}})
        for seed, (name, case) in enumerate(CASES.items(), first_seed):
            if name not in own["runs"]:
                own["prompts"], own["runs"][name] = _record(case, split, seed, starter, progress)
                _FILE.write_bytes(lzma.compress(json.dumps(stored).encode()))


if __name__ == "__main__":
    with display() as shown:
        _record_the_missing(shown)
