"""The rules of the cascade's episode, for a batch of them. The trainer and every token environment step these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dialogym.corpus.corpus import EARLIER_WORDS, NOTHING, Corpus
from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.retrieval import Neighbours
from dialogym.corpus.text import END, PAD, UNK, skeleton_text, tokenize
from dialogym.errors import DialogymError
from dialogym.models.cascade import Masker
from dialogym.models.decoding import DROP_EVERY, sample
from dialogym.models.language import Subwords, TextResponder
from dialogym.models.lstm_steps import Stepper, for_decoding
from dialogym.models.network import Responder, State
from dialogym.models.tokens import apply_mask, encode, lengths, pad, with_end
from dialogym.progress import SILENT, Progress
from dialogym.rewards.episodes import Episodes, columns_of
from dialogym.rewards.mix import Mix, Scores
from dialogym.runs.prompts import PROMPTS, Prompts
from dialogym.runs.resources import AnyGenerator, Resources


@dataclass(frozen=True)
class Examples:
    """An example is a row of (pair, retrieved pair), and is known by the number of its row."""

    corpus: Corpus
    rows: np.ndarray
    responses: np.ndarray
    """The pairs that random responses are drawn from: those of the same split."""
    extras: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    """The other columns of a user's prompts, by their pairs."""

    @classmethod
    def of(cls, corpus: Corpus, neighbours: Neighbours, split: str, retrieval: str = "query") -> "Examples":
        rows = neighbours.rows(corpus, split, retrieval)
        if not len(rows):
            raise DialogymError(f"The {split} split has no example under {retrieval} retrieval. Use a larger corpus.")
        return cls(corpus, rows, corpus.split(split))

    @classmethod
    def of_run(
        cls, resources: Resources, split: str, retrieval: str = "query", progress: Progress = SILENT
    ) -> "Examples":
        """The user's prompts if the run has any. Its checks read the held-out ones only if they steer nothing."""
        if not resources.folder.has(PROMPTS):
            return cls.of(resources.corpus, resources.neighbours, split, retrieval)
        corpus, settings, parts = resources.corpus, resources.settings, Prompts.stored(resources.folder)
        if split != "test" and settings.patience:
            parts = parts.with_validation(settings.check_queries, False)
        elif split != "test" and settings.guard:
            parts = Prompts(parts.train, parts.train)
        prompts = parts[split != "train"]
        talks = progress.track("Retrieve for the prompts", map(turns_of, prompts), len(prompts))
        found = [resources.retriever.for_dialogues([turns])[0] for turns in talks]
        return cls.of_prompts(corpus, prompts, found, split)

    @classmethod
    def of_prompts(cls, corpus: Corpus, prompts: Sequence[Dialogue], found: list[list[int]], split: str) -> "Examples":
        """Each retrieves the first of its `found` pairs. The second's response stands in for a missing reference."""
        others, talks = corpus.split(split), []
        for prompt, hits in zip(prompts, found, strict=True):
            own, stand_in = prompt.extras.get("reference"), corpus.response([*hits[1:], others[0]][0])
            talks.append([*turns_of(prompt), own if isinstance(own, str) else stand_in])
        corpus, pairs = corpus.with_talks(talks)
        rows = np.column_stack([pairs, [[*hits, NOTHING][0] for hits in found]])
        return cls(corpus, rows, others, {pair: each.extras for pair, each in zip(pairs, prompts, strict=True)})

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_references(self) -> bool:
        """Whether a person wrote every response, and no retrieved one stands in."""
        return all(isinstance(columns.get("reference"), str) for columns in self.extras.values())

    def with_words(self) -> "Examples":
        """Only those whose query retrieved something, and so leave the masker a choice."""
        return replace(self, rows=self.rows[self.rows[:, 1] != NOTHING])

    def sample(self, count: int) -> "Examples":
        """At most `count`, in a shuffled order that is the same for every run on this corpus."""
        return replace(self, rows=np.random.default_rng(0).permutation(self.rows)[:count])

    def random_pairs(self, examples: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """For each example, a pair of its split other than its own, picked by uniform `noise`."""
        own = np.searchsorted(self.responses, self.rows[examples, 0])
        ahead = 1 + (noise.astype(np.float64) * (len(self.responses) - 1)).astype(np.int64)
        return self.responses[(own + ahead) % len(self.responses)]


_GIVEN = ("queries", "retrieved_queries", "references", "retrieved_responses", "random_responses")


class CascadeBatch:
    """Each slot holds an episode: a masking phase, a response phase, and then one reward.

    An action tensor has a row for every slot, and a slot that is not in that action's phase ignores it.
    No transition branches on a tensor's value, so none waits for the device.
    """

    def __init__(
        self, examples: Examples, reward: Mix, device: torch.device | str = "cpu", subwords: Subwords | None = None
    ) -> None:
        """With `subwords`, the responses are written in a language model's tokens, and not in the corpus's words."""
        self.examples, self.reward, self.device, self.subwords = examples, reward, torch.device(device), subwords
        self.max_length = examples.corpus.max_length
        self.response_length = subwords.max_length if subwords else self.max_length
        self.noise_width = max(self.max_length, self.response_length)
        self._response_places = torch.arange(self.response_length, device=device)
        self._places = torch.arange(self.max_length, device=device)
        self.resize(0)

    def resize(self, slots: int) -> None:
        """Make `slots` empty slots, each of which counts as finished."""

        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(slots, *shape, dtype=dtype, device=self.device)

        self._pairs = zeros(3)  # the example's own, the retrieved and the random one
        self._asked: list[Sequence[str]] = []
        self._ids = zeros(len(_GIVEN), self.max_length)
        self.earlier = zeros(EARLIER_WORDS)
        """The rarest words of the turns before the query."""
        self.words = zeros()
        """How many words the retrieved response has."""
        self.keep = zeros(self.max_length, dtype=torch.bool)
        self.decided = zeros()
        """How many of them the masker has kept or blanked."""
        self.response = zeros(self.response_length)
        self.written = zeros()
        self.done = ~zeros(dtype=torch.bool)

    def __len__(self) -> int:
        return len(self.done)

    def reset(self, examples: np.ndarray, random_pairs: np.ndarray, repeats: int = 1) -> None:
        """Start a new batch: `repeats` slots in a row for each example, which share its random response."""
        self.resize(len(examples) * repeats)
        self.restart(slice(None), examples.repeat(repeats), random_pairs.repeat(repeats))

    def restart(self, slots: Tensor | slice, examples: np.ndarray, random_pairs: np.ndarray) -> None:
        """Start new episodes in some slots, and leave the others as they are."""
        self._fill(slots, np.column_stack([self.examples.rows[examples], random_pairs]))

    def ask(self, dialogues: Sequence[Sequence[str]], retrieved: np.ndarray) -> None:
        """Start a batch from dialogues that are not the corpus's, and so have no reference or random response."""
        corpus = self.examples.corpus
        self.resize(len(dialogues))
        self._fill(slice(None), np.array([[NOTHING, pair, NOTHING] for pair in retrieved]))
        ids = encode(corpus.vocabulary, [turns[-1] for turns in dialogues], self.max_length, self.device)
        self.query[:, : ids.shape[1]], self._asked = ids, list(dialogues)
        self.earlier = torch.from_numpy(corpus.earlier_ids_of(dialogues)).to(self.device)

    def take(self, slots: np.ndarray, retrieved: np.ndarray | None = None) -> None:
        """Keep only these slots, of which some may come several times. With `retrieved` pairs, they start anew."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and not name.endswith("places"):
                setattr(self, name, value[slots])
        self._asked = [self._asked[slot] for slot in slots] if self._asked else []
        if retrieved is not None:
            query, earlier, pairs = self.query.clone(), self.earlier.clone(), self._pairs.cpu().numpy()
            self._fill(slice(None), np.column_stack([pairs[:, 0], retrieved, pairs[:, 2]]))
            self.query[:], self.earlier = query, earlier

    def _fill(self, slots: Tensor | slice, pairs: np.ndarray) -> None:
        corpus = self.examples.corpus
        queries = corpus.query_ids(pairs[:, :2].ravel()).reshape(len(pairs), 2, -1)
        responses = corpus.response_ids(pairs.ravel()).reshape(len(pairs), 3, -1)
        self._pairs[slots] = torch.from_numpy(pairs).to(self.device)
        self._ids[slots] = torch.from_numpy(np.concatenate([queries, responses], 1)).to(self.device)
        self.earlier[slots] = torch.from_numpy(corpus.earlier_ids(pairs[:, 0])).to(self.device)
        self.words = lengths(self.retrieved_response)
        for state in (self.keep, self.decided, self.response, self.written, self.done):
            state[slots] = 0

    @property
    def query(self) -> Tensor:
        return self._ids[:, 0]

    @property
    def retrieved_query(self) -> Tensor:
        return self._ids[:, 1]

    @property
    def reference(self) -> Tensor:
        return self._ids[:, 2]

    @property
    def retrieved_response(self) -> Tensor:
        return self._ids[:, 3]

    @property
    def masking(self) -> Tensor:
        return self.decided < self.words

    @property
    def responding(self) -> Tensor:
        return ~(self.masking | self.done)

    @property
    def skeleton(self) -> Tensor:
        """[slots, max_length]. Words that are not yet decided show as padding."""
        return apply_mask(self.retrieved_response, self.keep) * (self._places < self.decided[:, None])

    def mask_word(self, keep: Tensor) -> None:
        """Keep or blank the next word of each retrieved response: bool [slots]."""
        masking = self.masking
        self.keep = self.keep | ((self._places == self.decided[:, None]) & (keep & masking)[:, None])
        self.decided = self.decided + masking

    def mask(self, keep: Tensor) -> None:
        """Decide all the remaining words at once: bool [slots, max_length]."""
        remaining = (self._places >= self.decided[:, None]) & (self.retrieved_response != PAD)
        self.keep = self.keep | (keep & remaining)
        self.decided = self.words.clone()

    def respond(self, tokens: Tensor) -> None:
        """Write one token of each response: int64 [slots].

        `END` or the length cap ends the episode. The other special ids are written as `UNK`.
        """
        responding = self.responding
        ends = responding & (tokens == END)
        writes = responding ^ ends
        here = (self._response_places == self.written[:, None]) & writes[:, None]
        self.response = torch.where(here, tokens.masked_fill(tokens < END, UNK)[:, None], self.response)
        self.written = self.written + writes
        self.done = self.done | ends | (self.written == self.response_length)

    def write(self, actions: Tensor) -> None:
        """Write whole responses, as `respond` would with each column of int64 [slots, response_length] in turn.

        It is for slots that have written nothing yet.
        """
        responding = self.responding
        writes = ((actions == END).cumsum(1) == 0) & responding[:, None]
        self.response = torch.where(writes, actions.masked_fill(actions < END, UNK), self.response)
        self.written = self.written + writes.sum(1)
        self.done = self.done | responding

    def score(self, episodes: Episodes | None = None) -> Scores:
        """One call of the reward, on `episodes` or on every slot."""
        return self.reward.score(self.episodes() if episodes is None else episodes, self.device)

    def episodes(self, slots: Tensor | None = None) -> Episodes:
        """A copy of some slots as they stand, which later steps do not change."""
        corpus, extras = self.examples.corpus, self.examples.extras
        slots = torch.arange(len(self), device=self.device) if slots is None else slots
        pairs, response = self._pairs[slots], self.response[slots]
        keep, decided = self.keep[slots], self.decided[slots]
        ids = dict(zip(_GIVEN, self._ids[slots].unbind(1), strict=True))

        def lookup(text: Callable[[int], Any], column: int) -> Callable[[], list[Any]]:
            return lambda: [text(pair) for pair in pairs[:, column].tolist()]

        def skeletons() -> list[str]:
            rows = zip(lookup(corpus.response, 1)(), decided.tolist(), keep.tolist(), strict=True)
            return [skeleton_text(tokenize(text)[:count], kept) for text, count, kept in rows]

        @cache
        def responses() -> list[str]:
            return [*map((self.subwords or corpus.vocabulary).decode, response.tolist())]

        def own_ids() -> list[list[int]]:
            return [self.subwords.to_own(row[row > END]).tolist() for row in response if self.subwords]

        asked = [self._asked[slot] for slot in slots.tolist()] if self._asked else []
        # Rewards get the corpus's words, whatever wrote the response.
        words = pad([*map(corpus.vocabulary.encode, responses())], self.device) if self.subwords else response
        return Episodes(
            tokenizer=corpus.vocabulary,
            ids=ids | {"responses": words, "skeletons": self.skeleton[slots]},
            queries=[turns[-1] for turns in asked] or lookup(corpus.query, 0),
            contexts=[[*turns[:-1]] for turns in asked] or lookup(corpus.context, 0),
            references=lookup(corpus.response, 0),
            retrieved_queries=lookup(corpus.query, 1),
            retrieved_responses=lookup(corpus.response, 1),
            random_responses=lookup(corpus.response, 2),
            skeletons=skeletons,
            responses=responses,
            extras=columns_of(lookup(lambda pair: extras.get(pair, {}), 0)()) if extras else None,
            response_ids=own_ids if self.subwords else None,
        )


# `Stepper.follow` counts on the CPU's dropping finished rows at once.
_DROP_EVERY = {"cpu": 1, "cuda": DROP_EVERY}


def choose_mask(logits: Tensor, noise: Tensor | None) -> Tensor:
    """Which words to keep, for uniform `noise` shaped like the logits."""
    return logits > 0 if noise is None else noise < logits.sigmoid()


@torch.no_grad()
def play_masker(batch: CascadeBatch, masker: Masker, noise: Tensor | None, slots: Tensor | slice = slice(None)) -> None:
    """Finish the masking phase. `slots` must hold every slot that is in it; `noise` is [all slots, noise_width]."""
    logits = masker(batch.query[slots], batch.retrieved_query[slots], batch.retrieved_response[slots])
    keep = torch.zeros_like(batch.keep)
    keep[slots] = choose_mask(logits, None if noise is None else noise[slots, : batch.max_length])
    batch.mask(keep)


def start_generator(batch: CascadeBatch, generator: AnyGenerator, slots: Tensor | None = None, repeats: int = 1) -> Any:
    """Its own kind of `State`, after the queries and skeletons. With `repeats` slots to a query, that is read once."""
    if isinstance(generator, TextResponder):
        episodes = batch.episodes(slots)
        return generator.start_from(episodes.queries, episodes.skeletons, repeats)
    rows = slice(None) if slots is None else slots
    return generator.start(batch.query[rows][::repeats], batch.skeleton[rows], repeats, batch.earlier[rows][::repeats])


@torch.no_grad()
def play_generator(
    batch: CascadeBatch,
    generator: AnyGenerator,
    noise: Tensor | None,
    temperature: float = 1.0,
    slots: Tensor | None = None,
    repeats: int = 1,
) -> None:
    """Play the response phase, token by token. `slots` must hold every slot that is in it."""

    def choose(logits: Tensor, live: Tensor, position: int) -> Tensor:
        return logits.argmax(-1) if noise is None else sample(logits, noise[live, position])

    state = start_generator(batch, generator, slots, repeats)
    play_choices(batch, for_decoding(generator, temperature), state, choose, temperature, slots)


@torch.no_grad()
def play_choices(
    batch: CascadeBatch,
    generator: Responder | Stepper,
    state: State,
    choose: Callable[[Tensor, Tensor, int], Tensor],
    temperature: float,
    slots: Tensor | None = None,
) -> None:
    """The same from a first `state`. `choose` gets the logits, their slots and the position, and gives the tokens."""
    live = torch.arange(len(batch), device=batch.device) if slots is None else slots
    actions = torch.full_like(batch.response, END)
    tokens, ended = torch.full_like(live, END), torch.zeros_like(live, dtype=torch.bool)
    for position in range(batch.response_length):
        logits, state = generator.step(state, tokens, position == 0, temperature)
        actions[live, position] = tokens = choose(logits, live, position)
        ended |= tokens == END
        if (position + 1) % _DROP_EVERY[batch.device.type] == 0 and ended.any():
            going = (~ended).nonzero().squeeze(1)
            if not len(going):
                break
            live, tokens, ended, state = live[going], tokens[going], ended[going], state.select(going)
    batch.write(actions)


def play_responses(batch: CascadeBatch, responses: Tensor) -> None:
    """Play the response phase with given responses: [slots, response_length]."""
    batch.write(with_end(responses))
