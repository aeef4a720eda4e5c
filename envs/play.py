"""Networks taking their turns in the core. Without noise, each makes its likeliest choice."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dialogym.corpus.text import END
from dialogym.envs.cascade_batch import CascadeBatch
from dialogym.models.decoding import sample, search
from dialogym.models.generators import AnyGenerator
from dialogym.models.language import TextResponder
from dialogym.models.lstm_steps import Stepper, for_decoding
from dialogym.models.masker import Masker
from dialogym.models.responder import Responder, State
from dialogym.models.tokens import with_end

# Dropping finished rows saves work, but a GPU has to be waited for to learn which they are.
# `Stepper.follow` counts on the CPU's dropping them at once.
_DROP_EVERY = {"cpu": 1, "cuda": 8}


def choose_mask(logits: Tensor, noise: Tensor | None) -> Tensor:
    """Which words to keep, for uniform `noise` shaped like the logits."""
    return logits > 0 if noise is None else noise < logits.sigmoid()


@torch.no_grad()
def play_masker(core: CascadeBatch, masker: Masker, noise: Tensor | None, slots: Tensor | slice = slice(None)) -> None:
    """Finish the masking phase. `slots` must hold every slot that is in it; `noise` is [all slots, noise_width]."""
    logits = masker(core.query[slots], core.retrieved_query[slots], core.retrieved_response[slots])
    keep = torch.zeros_like(core.keep)
    keep[slots] = choose_mask(logits, None if noise is None else noise[slots, : core.max_length])
    core.mask(keep)


def start_generator(core: CascadeBatch, generator: AnyGenerator, slots: Tensor | None = None, repeats: int = 1) -> Any:
    """Its own kind of `State`, after the queries and skeletons. With `repeats` slots to a query, that is read once."""
    if isinstance(generator, TextResponder):
        episodes = core.episodes(slots)
        return generator.start_from(episodes.queries, episodes.skeletons, repeats)
    rows = slice(None) if slots is None else slots
    return generator.start(core.query[rows][::repeats], core.skeleton[rows], repeats)


@torch.no_grad()
def play_generator(
    core: CascadeBatch,
    generator: AnyGenerator,
    noise: Tensor | None,
    temperature: float = 1.0,
    slots: Tensor | None = None,
    repeats: int = 1,
) -> None:
    """Play the response phase, token by token. `slots` must hold every slot that is in it."""

    def choose(logits: Tensor, live: Tensor, position: int) -> Tensor:
        return logits.argmax(-1) if noise is None else sample(logits, noise[live, position])

    state = start_generator(core, generator, slots, repeats)
    play_choices(core, for_decoding(generator, temperature), state, choose, temperature, slots)


@torch.no_grad()
def play_choices(
    core: CascadeBatch,
    generator: Responder | Stepper,
    state: State,
    choose: Callable[[Tensor, Tensor, int], Tensor],
    temperature: float,
    slots: Tensor | None = None,
) -> None:
    """The same from a first `state`. `choose` gets the logits, their slots and the position, and gives the tokens."""
    live = torch.arange(len(core), device=core.device) if slots is None else slots
    actions = torch.full_like(core.response, END)
    tokens, ended = torch.full_like(live, END), torch.zeros_like(live, dtype=torch.bool)
    for position in range(core.response_length):
        logits, state = generator.step(state, tokens, position == 0, temperature)
        actions[live, position] = tokens = choose(logits, live, position)
        ended |= tokens == END
        if (position + 1) % _DROP_EVERY[core.device.type] == 0 and ended.any():
            going = (~ended).nonzero().squeeze(1)
            if not len(going):
                break
            live, tokens, ended, state = live[going], tokens[going], ended[going], state.select(going)
    core.write(actions)


def play_responses(core: CascadeBatch, responses: Tensor) -> None:
    """Play the response phase with given responses: [slots, response_length]."""
    core.write(with_end(responses))


@torch.no_grad()
def play_search(core: CascadeBatch, generator: AnyGenerator, beam: int, repeats: bool) -> None:
    """Play the response phase with the best responses that a beam search finds."""
    found = search(generator, start_generator(core, generator), len(core), beam, core.response_length, repeats)
    play_responses(core, found.responses[:, 0])
