"""Training a policy on a text environment: play, work out the advantages, and take a few clipped steps."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.profiler import record_function

from dialogym import processes
from dialogym.agents.algorithms import CLIPPED, CheckedAlgorithm, Rollouts, generalised_advantages, others_lead
from dialogym.agents.guards import Guards, paid
from dialogym.agents.loop import group_figures
from dialogym.agents.rare import Successes, ended_sooner
from dialogym.agents.settings import CHAT, LearnSettings
from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.transcripts import Transcript, by_name, rewards_of
from dialogym.envs.conversations import Conversations
from dialogym.envs.rollout import check_partner, rollout
from dialogym.errors import DialogymError
from dialogym.models.chat import ChatModel
from dialogym.models.devices import is_out_of_memory, seed_stage
from dialogym.models.fitting import Batches
from dialogym.models.tokens import shared_length
from dialogym.models.turns import Trainable
from dialogym.runs.checkpoints import Stateful

_SEARCHES = 3  # more batches in a step
_CPU_WRITTEN = 300  # the agent's tokens in a backward pass; more take memory, and make a CPU no faster


class Learner:
    """Trains `policy` in place. Several processes each play their share of the prompts, and average their gradients."""

    def __init__(
        self,
        policy: Trainable,
        conversations: Conversations,
        prompts: Sequence[Dialogue],
        settings: LearnSettings,
        algorithm: CheckedAlgorithm | None = None,
        guards: Guards | None = None,
    ) -> None:
        self.checked = algorithm or CheckedAlgorithm(settings, known=CLIPPED)
        self._algorithm, self.reward, self.episodes = self.checked.algorithm, conversations.reward, 0
        self.policy, self._conversations, self._prompts, self._settings = policy, conversations, prompts, settings
        self._rng = seed_stage(settings.seed, "learn", same_in_all=True)
        self._draws = Batches(np.zeros(len(prompts)), settings.batch, self._rng, divided=False)
        self._weights = [weight for weight in policy.parameters() if weight.requires_grad]
        self._device = self._weights[0].device
        self.value_head = ValueHead(policy.width).to(self._device)
        groups: list[Any] = [
            {"params": self._weights},
            {"params": [*self.value_head.parameters()], "lr": settings.value_rate},
        ]
        self._optimizer = torch.optim.Adam(groups, settings.rate, (settings.momentum, 0.999), fused=True)
        self._micro_tokens, policy.checkpointing = settings.micro_tokens, settings.checkpointing
        self.played: list[Transcript] = []
        """The last step's episodes."""
        self.guards, self.spent = guards, Spent()
        self.successes = Successes(guards, settings.pay_cut) if settings.replays and not self.checked.stateful else None

    def stateful(self) -> Stateful:
        shared = {"policy": self.policy, "value": self.value_head, "optimizer": self._optimizer}
        spent = self.spent if self._settings.token_budget else None
        own = {"draws": self._draws, "guards": self.guards, "successes": self.successes, "spent": spent}
        used = {name: thing for name, thing in own.items() if thing is not None}
        return Stateful(shared, used | self.checked.stateful, self._conversations.stateful())

    def examples(self) -> list[dict[str, Any]]:
        return [shown(self.played[0])]

    def step(self) -> dict[str, float]:
        """One batch of episodes, and `epochs` updates. Gives the figures to log."""
        settings = self._settings
        drawn = np.resize(next(self._draws), settings.batch).repeat(settings.samples)
        self.episodes += len(drawn)
        with self.policy.remembering():
            self.played = self._play(drawn)
            everyones = processes.everyones(self.played)
            if self.successes:
                self._search(self.successes, everyones)
            if not (self.successes and self.successes.is_searching):
                self.spent.tokens += sum(len(turn.ids) for each in everyones for turn in each.turns)
            compared = 1 if self._algorithm.needs_values else settings.samples
            net = processes.share(paid(everyones, compared, self.guards, settings.pay_cut))
            with record_function("step/reference"):
                rollouts = self.rollouts(net)
            advantages = self.checked.advantages(rollouts)
            targets = generalised_advantages(rollouts) + rollouts.values if self._algorithm.needs_values else None
            if self._is_idle(rollouts, advantages):
                rollouts, advantages, targets = replace(rollouts, anchor=0.0), torch.zeros_like(advantages), None
            self.backward(net, rollouts, advantages, targets)
        norm = self._update()
        for _ in range(settings.epochs - 1):
            self.backward(net, rollouts, advantages, targets, is_first=False)
            norm = self._update()
        self._replay()
        return self._figures(net, rollouts) | {"gradient_norm": norm}

    @record_function("step/play")
    def _play(self, rows: np.ndarray) -> list[Transcript]:
        """This process's share of the episodes.

        A prompt's samples meet a user with the same luck, so they are one conversation until the agent's turns differ.
        What they share is read once, and its advantages cancel. So the credit begins at the turn in which they part.
        """
        seeds, first = self._rng.integers(2**31, size=len(rows)).tolist(), dict[int, int]()
        given = [self._prompts[row] for row in rows], seeds, [*map(first.setdefault, rows.tolist(), seeds)]
        check_partner(played := rollout(self.policy, self._conversations, *map(processes.share, given)))
        return played

    def _search(self, successes: Successes, everyones: list[Transcript]) -> None:
        """While successes are few, play more prompts, each once, and with room only for replies like those found."""

        def find(played: list[Transcript]) -> None:
            if self._settings.env == CHAT and self._conversations.turns == 1:
                successes.remember(processes.everyones(ended_sooner(played, policy, self._conversations)))

        policy, count = cast(ChatModel, self.policy), self._settings.batch * self._settings.samples
        successes.note(everyones)
        if successes.is_rare:
            find(self.played)
        cap = policy.max_new_tokens
        try:
            for _ in range(_SEARCHES):
                if successes.wants_more:
                    policy.max_new_tokens = min(2 * successes.longest or cap, cap)
                    played = self._play(np.resize(self._rng.permutation(len(self._prompts)), count))
                    (successes.remember if successes.longest else successes.note)(processes.everyones(played))
                    find(played)
                    successes.searched += count
        finally:
            policy.max_new_tokens = cap

    def _replay(self) -> None:
        """Imitate the rare successes. They are few, so this costs far less than finding the next."""
        lessons, shares = self.successes.lessons() if self.successes else ([], [])

        def add_gradient(rows: Tensor) -> None:
            turns = [(turn, shares[row]) for row in rows.tolist() for turn in lessons[row].turns]
            found = self.policy.rescore([turn for turn, _ in turns])[0]
            (-found @ found.new_tensor([share for turn, share in turns for _ in turn.ids])).backward()

        for _ in range(self._settings.replays if lessons else 0):
            self._in_micro_batches(lessons, torch.ones(len(lessons)), add_gradient)
            self._update()

    def _is_idle(self, rollouts: Rollouts, advantages: Tensor) -> bool:
        """Whether the policy still is its anchor, and the rewards prefer no episode to another.

        The true gradient is then 0. What would be computed is rounding in the KL, which Adam scales up to a full step.
        """
        if self._settings.continue_from or any(state["exp_avg_sq"].any() for state in self._optimizer.state.values()):
            return False
        if self._algorithm.needs_values:  # it compares the whole batch, and not a prompt's samples
            return len(processes.pooled(rollouts.rewards[rollouts.scored].sum(1)).unique()) < 2
        leads = others_lead(rollouts.returns()) if self._algorithm.compares_samples else advantages
        return not any(processes.gathered(bool(leads.any())))

    @torch.no_grad()
    def rollouts(self, played: Sequence[Transcript]) -> Rollouts:
        """An episode that is not read again counts as unscored."""
        said = [transcript.turns for transcript in played]
        ids = self._padded([[token + 1 for turn in own for token in turn.ids] for own in said], torch.long) - 1
        turns = self._padded([[n for n, turn in enumerate(own) for _ in turn.ids] for own in said], torch.long)
        old = self._padded([[p for turn in own for p in turn.log_probabilities] for own in said], torch.float32)
        (rewards, shares), reference, written = self._weighed(played), old.clone(), ids >= 0
        settings, values = self._settings, torch.zeros_like(old)

        def read_reference(rows: Tensor) -> None:
            reference[rows] = self._rescore(played, rows, written, reference=True)[0]

        def read_values(rows: Tensor) -> None:
            values[rows] = self._rescore(played, rows, written)[1]

        if settings.anchor and not self.policy.is_reference():  # or the KL would start at the rounding, and not at 0
            self._in_micro_batches(played, shares, read_reference)
        if self._algorithm.needs_values:
            self._in_micro_batches(played, shares, read_values)
        rewards[shares == 0] = math.nan
        given = settings.samples, values, settings.anchor, settings.clip_range, settings.gae_lambda
        return Rollouts(ids.clamp(min=0), written, turns, old, reference, rewards, *given)

    @record_function("step/gradient")
    def backward(
        self,
        played: Sequence[Transcript],
        rollouts: Rollouts,
        advantages: Tensor,
        targets: Tensor | None,
        is_first: bool = True,
    ) -> None:
        """Set the gradients to those of the loss.

        In bf16, sampling and scoring round so differently that a turn's ratio often leaves the clip range before any
        weight has moved. There the first pass therefore sets the old log-probabilities of `rollouts` to its own.
        """
        shares, is_rounded = self._weighed(played)[1], is_first and self._settings.precision == "bf16"
        is_reference = is_rounded and self.policy.is_reference()

        def add_gradient(rows: Tensor) -> None:
            log_probabilities, values = self._rescore(played, rows, rollouts.written)
            if is_rounded:
                rollouts.old_log_probabilities[rows] = log_probabilities.detach()
            if is_reference:
                rollouts.reference_log_probabilities[rows] = log_probabilities.detach()
            part = rollouts.select(rows)
            log_probabilities.register_hook(shares[rows, None].mul)
            loss = self.checked.loss(part, advantages[rows], log_probabilities)
            if targets is not None:
                loss = loss + ((values - targets[rows]).square() * part.counted).sum(1).mean() / 2
            (loss * len(rows) / len(advantages)).backward()

        self._in_micro_batches(played, shares, add_gradient)

    def _weighed(self, played: Sequence[Transcript]) -> tuple[Tensor, Tensor]:
        """The rewards [episodes, turns], and how many episodes each stands for in the gradient.

        Where samples are compared, a group of equal rewards has only the anchor's gradient. Such groups are often most
        of a batch, so two episodes stand for each. They are drawn like the rest, which leaves the gradient unbiased.
        """
        settings, rewards = self._settings, self._padded([each.paid or [math.nan] for each in played], torch.float64)
        scored = ~rewards.isnan().any(1).view(-1, settings.samples)
        groups = rewards.unflatten(0, scored.shape).masked_fill(~scored[..., None], math.nan)
        is_tied = ~others_lead(groups).flatten(1).any(1, keepdim=True) & self._algorithm.compares_samples
        few = scored & (scored.cumsum(1) <= 2) & (settings.anchor > 0)
        thinned = few * scored.sum(1, keepdim=True) / few.sum(1, keepdim=True).clamp(min=1)
        return rewards, torch.where(is_tied, thinned, scored.float()).flatten()

    def _padded(self, rows: list[list[Any]], dtype: torch.dtype) -> Tensor:
        return pad_sequence([torch.tensor(row or [0], dtype=dtype) for row in rows], True).to(self._device)

    def _in_micro_batches(self, played: Sequence[Transcript], shares: Tensor, work: Callable[[Tensor], None]) -> None:
        """Give `work` the episodes that have a share. If memory runs out, it begins again with half as many tokens."""
        while True:
            self._optimizer.zero_grad()
            for rows, tokens in self._micro_batches(played, shares.nonzero()[:, 0].tolist()):
                try:
                    work(torch.tensor(rows, device=self._device))
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    self._save_memory(len(rows), tokens)
                    break
            else:
                return

    def _micro_batches(self, played: Sequence[Transcript], rows: list[int]) -> Iterator[tuple[list[int], int]]:
        """Each with its tokens, of which those that a turn shares with the one before are read only once."""

        def added(row: int, last: list[int]) -> tuple[int, list[int]]:
            count = 0
            for ids in (turn.prompt + turn.ids for turn in played[row].turns):
                count, last = count + len(ids) - shared_length(last, ids), ids
            return count, last

        batch, tokens, last = list[int](), 0, list[int]()
        for row in rows:
            count, last = added(row, last)
            written = sum(len(turn.ids) for each in (*batch, row) for turn in played[each].turns)
            is_full = tokens + count > self._micro_tokens or (written > _CPU_WRITTEN and self._device.type == "cpu")
            if len(batch) == self._settings.micro_batch or (batch and is_full):
                yield batch, tokens
                batch, tokens, count = [], 0, added(row, [])[0]
            batch, tokens = [*batch, row], tokens + count
        if batch:
            yield batch, tokens

    def _save_memory(self, episodes: int, tokens: int) -> None:
        if episodes > 1:
            self._micro_tokens = max(tokens // 2, 1)
            warnings.warn(f"Memory ran out. Training goes on with --micro-tokens {self._micro_tokens}.", stacklevel=1)
        elif not self.policy.checkpointing:
            self.policy.checkpointing = True
            warnings.warn("Memory ran out on a single episode. Training goes on with --checkpointing.", stacklevel=1)
        else:
            raise DialogymError(
                f"Memory ran out on a single episode of {tokens:,} tokens, even with --checkpointing. Choose a smaller "
                "model, shorter prompts, or a lower --max-new-tokens or --turns."
            )

    def _rescore(
        self, played: Sequence[Transcript], rows: Tensor, written: Tensor, reference: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities and the values of some episodes: [rows, actions]."""
        found, features = self.policy.rescore([turn for row in rows.tolist() for turn in played[row].turns], reference)
        places = written[rows]
        empty = found.new_zeros(places.shape)
        return empty.masked_scatter(places, found), empty.masked_scatter(places, self.value_head(features))

    @record_function("step/update")
    def _update(self) -> float:
        for weight in (*self._weights, *self.value_head.parameters()):
            weight.grad = processes.averaged(torch.zeros_like(weight) if weight.grad is None else weight.grad)
        norm = float(nn.utils.clip_grad_norm_(self._weights, self._settings.clip_norm))
        if not math.isfinite(norm):
            raise DialogymError("The gradient is not finite. Scale the reward down, or lower --rate.")
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def _figures(self, net: Sequence[Transcript], rollouts: Rollouts) -> dict[str, float]:
        played, drift = self.played, rollouts.old_log_probabilities - rollouts.reference_log_probabilities
        totals, terms = rewards_of(played), by_name(each.terms for each in played)
        columns = {"reward": totals} | {f"reward/{name}": values for name, values in terms.items()}
        if self._settings.anchor:
            columns["kl"] = (drift.sum(1) * self._weighed(net)[1])[rollouts.scored].cpu().numpy()
        figures = by_name(each.figures for each in played)
        columns |= {"length": figures.pop("tokens")} | figures
        columns |= {name: each.numpy() for name, each in group_figures(totals, terms, rollouts.samples).items()}
        columns["unscored"] = np.isnan(totals)
        everyone = processes.gathered(columns)
        joined = {name: np.concatenate([own.get(name, []) for own in everyone]).astype(float) for name in columns}
        means = {name: float(np.nanmean(values)) for name, values in joined.items() if not np.isnan(values).all()}
        means |= {"searched": self.successes.searched} if self.successes and self.successes.searched else {}
        return means | {f"price/{name}": price for name, price in (self.guards.prices if self.guards else {}).items()}


@dataclass
class Spent:
    tokens: int = 0
    """Those that training has sampled, but for the search for a first success."""


class ValueHead(nn.Sequential):
    """The value before an action, from the policy's features [..., width]. Its loss does not reach the policy."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.LayerNorm(width, elementwise_affine=False), nn.Linear(width, 1))
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, features: Tensor) -> Tensor:
        # Scaled so that a step of Adam moves the value about as far as it moves the bias, whatever the width.
        return self[1](self[0](features.detach().float()) / features.shape[-1] ** 0.5)[..., 0]


def shown(transcript: Transcript) -> dict[str, Any]:
    """An episode as a display takes it. Its `response` is the agent's first turn, which answers the query."""
    is_long = len(transcript.messages) > len(transcript.prompt) + 1
    whole = {"conversation": list(transcript.messages)} if is_long else {}
    return {"query": turns_of(transcript.prompt)[-1], "response": "".join(transcript.replies[:1])} | whole
