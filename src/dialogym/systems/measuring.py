"""The measurements of each response that need a model or the corpus. They are kept in the system's record."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from scipy.special import expit

from dialogym.agents.pretraining import ensure, train_judge
from dialogym.corpus.text import UNK, tokenize
from dialogym.critics.lstm import LstmCritic
from dialogym.critics.sense import SenseCritic
from dialogym.critics.wary import WaryCritic
from dialogym.errors import DialogymError
from dialogym.files import digest, read_json
from dialogym.metrics.wording import surprisal
from dialogym.models.rgrw import Rgrw
from dialogym.runs.critics import critic_folder, critic_part, open_critic
from dialogym.runs.folder import file_stem
from dialogym.systems.records import Queries, dialogues_in
from dialogym.systems.settings import BUILT_IN, OWN
from dialogym.systems.workshop import Workshop

Embedder = Callable[[str], np.ndarray]
"""From a text to the vectors of its known words: [words, width]."""
_RIVALS, _TURNS = 4, 3
_CHUNK = 100
_Reply = tuple[tuple[str, ...], str]


def measure(workshop: Workshop) -> None:
    """Bring the records of every seed up to the same judges and word vectors."""
    settings, folder, queries = workshop.settings, workshop.folder, workshop.folder.queries()
    found = [(place, record) for place in (folder, *folder.repeats()) for record in place.records()]
    main, *others = (ScoreBook(name, workshop, queries) for name in settings.judges)
    books = {"critic": main} | {f"critic_{number}": book for number, book in enumerate(others, 2)}
    vectors, open_vectors = _choose_vectors(workshop, [record.name for _, record in found])
    vectors_digest = digest(Path(settings.word_vectors).expanduser()) if settings.word_vectors else vectors
    instruments = {
        "judge": main.name,
        "judge_digest": main.digest,
        "judges": {
            key: {"name": b.name or OWN, "digest": b.digest, "kinship": b.kinship()} for key, b in books.items()
        },
        "judged_queries": len(main.asked),
        "judged_turns": _TURNS,
        "word_vectors": vectors,
        "word_vectors_digest": vectors_digest,
    }
    stale = [(place, record) for place, record in found if record.instruments != instruments]
    for book in books.values() if stale else ():
        book.score(record.responses for _, record in stale)

    embedder, corpus = cache(open_vectors), workshop.corpus
    counts = cache(lambda: Counter(word for pair in corpus.split("train") for word in tokenize(corpus.response(pair))))
    for place, record in stale:
        judged = {key: book.chances(record.responses) for key, book in books.items()}
        record.measures = {key: value for key, value in record.measures.items() if "critic" not in key} | judged
        if record.instruments.get("word_vectors_digest") != vectors_digest:
            embed, responses = embedder(), record.responses
            pairs = [(embed(text), embed(row["reference"])) for text, row in zip(responses, queries, strict=True)]
            record.measures["embedding_average"] = [average_similarity(*pair) for pair in pairs]
            record.measures["embedding_extrema"] = [extrema_similarity(*pair) for pair in pairs]
            record.measures["surprisal"] = surprisal([*map(tokenize, responses)], counts())
        record.instruments = instruments
        place.save(record)


def critic_digest(name: str | Path) -> str:
    return digest(*sorted(critic_folder(str(name)).rglob("*.safetensors")))


class ScoreBook:
    """The scores of one judging critic. It scores a reply to a query once, whichever systems and seeds gave it."""

    def __init__(self, name: str, workshop: Workshop, queries: Queries) -> None:
        """`name` is `strong`, a folder, or empty for the critic that the comparison trains to be its judge."""
        self.name, self.digest, self._shop = name, name and critic_digest(name), workshop
        references, judged = [row["reference"] for row in queries], workshop.settings.judged_queries or None
        self.asked = [turns[-_TURNS:] for turns in dialogues_in(queries)][:judged]
        steps = 1 + np.arange(_RIVALS) % (len(queries) - 1)
        self._rivals = [[*np.roll(np.array(references, dtype=object), -step)] for step in steps]

    def score(self, responses: Iterable[Sequence[str]]) -> None:
        """Score those of the systems' responses, and of the random human ones, that have no score yet."""
        wanted = {pair for texts in (*responses, *self._rivals) for pair in zip(self.asked, texts, strict=False)}
        chunks: list[list[_Reply]] = []
        for _, pairs in groupby(sorted(wanted - self._scores.keys()), lambda pair: pair[0]):
            if not chunks or len(chunks[-1]) >= _CHUNK:  # a query's replies stay together, and share its reading
                chunks.append([])
            chunks[-1] += pairs
        if not chunks:
            return
        critic, progress = open_critic(str(self._folder)).to(self._shop.device), self._shop.progress
        progress.start(f"Judge new replies{f' by {Path(self.name).name}' if self.name else ''}", sum(map(len, chunks)))
        self._file.parent.mkdir(exist_ok=True)
        for chunk in chunks:
            scores = critic.score([turns for turns, _ in chunk], [[text] for _, text in chunk])[:, 0].tolist()
            self._scores.update(zip(chunk, scores, strict=True))
            with self._file.open("a", encoding="utf-8") as stream:  # the break comes first, after a line cut short
                stream.writelines("\n" + json.dumps([*pair, self._scores[pair]]) for pair in chunk)
            progress.advance(len(chunk))

    def chances(self, responses: Sequence[str]) -> list[float]:
        """For each judged query, the probability that the response, and not another query's human one, is real."""
        own, *rivals = (
            [self._scores[pair] for pair in zip(self.asked, texts, strict=False)]
            for texts in (responses, *self._rivals)
        )
        return expit(np.subtract(own, rivals)).mean(0).tolist()

    def kinship(self) -> str:
        """How it is related to the critic that `cas` trained against, as the end of a sentence; or nothing."""
        settings, folder = self._shop.settings, self._shop.folder
        theirs = critic_folder(settings.critic) if settings.critic else folder.path / critic_part(settings.recipe)
        if not (folder.has("trained") and (theirs / "model.json").is_file()):
            return ""
        ours, trained = (read_json(path / "model.json") for path in (self._folder, theirs))
        kinds = {each["format"].removeprefix("dialogym-") for each in (ours, trained)}
        if (teacher := trained["sizes"].get("teacher")) and teacher == open_critic(str(self._folder)).origin:
            return "taught the critic that cas trained against"
        if len(kinds) == 1 or kinds <= {LstmCritic.kind, SenseCritic.kind, WaryCritic.kind}:  # each adds to the last
            return "is the same kind of network as the critic that cas trained against"
        # A critic's sizes name the pretrained models that it borrows, as in owner/model.
        borrowed = [{str(size) for size in each["sizes"].values() if "/" in str(size)} for each in (ours, trained)]
        shared = " and ".join(sorted(borrowed[0] & borrowed[1]))
        return f"is built on {shared}, as is the critic that cas trained against" if shared else ""

    @cached_property
    def _folder(self) -> Path:
        if self.name:
            return critic_folder(self.name)
        shop = self._shop
        _ = shop.vectors  # they start the judge's embeddings
        return ensure(shop.folder, "pretrained/judge", lambda: train_judge(shop.resources, shop.progress))

    @cached_property
    def _file(self) -> Path:
        stem = file_stem(self.digest or f"{OWN}-{critic_digest(self._folder)}")
        return self._shop.folder.path / f"scores/{stem}.jsonl"

    @cached_property
    def _scores(self) -> dict[_Reply, float]:
        scores = {}
        for line in self._file.read_bytes().splitlines() if self._file.exists() else ():
            with suppress(ValueError, TypeError):  # a damaged line's reply is scored again
                turns, response, score = json.loads(line)  # version 1 of a comparison has the query alone
                scores[(turns,) if isinstance(turns, str) else tuple(turns), response] = float(score)
        return scores


def average_similarity(response: np.ndarray, reference: np.ndarray) -> float:
    """The cosine of two texts' mean word vectors (Liu et al., 2016); 0 if either has no known word."""
    return _cosine(response.sum(0), reference.sum(0))


def extrema_similarity(response: np.ndarray, reference: np.ndarray) -> float:
    """The cosine of the vectors that take, in each dimension, the value farthest from zero."""
    return _cosine(_extrema(response), _extrema(reference))


def _extrema(vectors: np.ndarray) -> np.ndarray:
    high, low = vectors.max(0, initial=0), vectors.min(0, initial=0)
    return np.where(high >= -low, high, low)


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    norms = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float(first @ second) / norms if norms else 0.0


def _choose_vectors(workshop: Workshop, names: list[str]) -> tuple[str, Callable[[], Embedder]]:
    """What the tables call the vectors behind the embedding metrics, and what opens them."""
    if file := workshop.settings.word_vectors:
        return f"the vectors in {Path(file).name}", lambda: read_vectors(Path(file).expanduser())
    if pretrained := [name for name in names if name in BUILT_IN and name.startswith("rgrw")]:
        return f"the input embeddings of {workshop.settings.rgrw_encoder}", lambda: _of_encoder(workshop, pretrained[0])
    return "word vectors fitted to the training pairs", lambda: _of_corpus(workshop)


def _of_encoder(workshop: Workshop, name: str) -> Embedder:
    """A word's vector is the mean of its subwords'."""
    network = Rgrw.load(workshop.folder.part(f"pretrained/{name}"))
    table, tokenizer = network.encoder.get_input_embeddings().weight.detach().numpy(), network.tokenizer

    @cache
    def vectors(word: str) -> list[np.ndarray]:
        ids = tokenizer(word, add_special_tokens=False)["input_ids"]
        return [table[ids].mean(0)] if ids else []

    return lambda text: np.array([row for word in tokenize(text) for row in vectors(word)]).reshape(-1, table.shape[1])


def _of_corpus(workshop: Workshop) -> Embedder:
    table, vocabulary = workshop.vectors.weight.cpu().numpy(), workshop.corpus.vocabulary
    return lambda text: table[[word for word in vocabulary.encode(text) if word != UNK]]


def read_vectors(path: Path) -> Embedder:
    """A word and its numbers on each line, after word2vec's line of two sizes if there is one."""
    lines: dict[str, tuple[int, bytes]] = {}
    with path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            word, _, numbers = line.strip().partition(b" ")
            if b" " in numbers:
                lines.setdefault(word.decode("utf-8-sig", "replace").lower(), (number, numbers))
    if not lines:
        raise DialogymError(f"{path} has no word vectors. Each line must be a word and its numbers, split by spaces.")
    width = len(next(iter(lines.values()))[1].split())

    def vector(word: str) -> np.ndarray:
        number, numbers = lines[word]
        try:
            return np.asarray_chkfinite(numbers.split(), dtype=float).reshape(width)
        except ValueError:
            raise DialogymError(f"{path}, line {number}: expected a word and {width} numbers.") from None

    vector(next(iter(lines)))  # a file of another kind fails now, and not after the training
    return lambda text: np.array([vector(word) for word in tokenize(text) if word in lines]).reshape(-1, width)
