"""The cascade's reinforcement learning (Cai et al., Eq. 10–11): both agents sample, and learn from one reward."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import record_function

from dialogym import processes
from dialogym.agents import loop
from dialogym.agents.algorithms import CheckedAlgorithm, Rollouts
from dialogym.agents.baselines import Baseline, Groups, Normalizer, advantages, make_baseline
from dialogym.agents.cascade import Agents
from dialogym.agents.estimators import DRAWS, PolicyTerms, Recording, is_worthwhile, mask_terms, token_terms
from dialogym.agents.guards import Guards
from dialogym.agents.pretrained import trainable_copy
from dialogym.corpus.corpus import Corpus
from dialogym.corpus.dialogues import as_dialogue
from dialogym.corpus.text import PAD
from dialogym.corpus.transcripts import Transcript
from dialogym.critics.base import Critic
from dialogym.critics.sense import training_of
from dialogym.envs.cascade_batch import (
    CascadeBatch,
    choose_mask,
    play_generator,
    play_masker,
    start_generator,
)
from dialogym.errors import DialogymError
from dialogym.models.cascade import Generator, Masker
from dialogym.models.devices import autocast, seed_stage
from dialogym.models.fitting import Batches, rate_groups
from dialogym.models.tokens import with_end
from dialogym.rewards.episodes import Episodes
from dialogym.rewards.mix import Scores
from dialogym.runs.checkpoints import Stateful
from dialogym.runs.resources import AnyGenerator
from dialogym.settings import Settings, TrainerSettings

_CPU_TOKENS = 192
_NONE = ("unscored", 0)  # a figure that is not worth a place in the log


class Reinforce:
    """Trains copies of the given masker and generator, and keeps the originals as their anchors.

    Several processes each play their share of the batch and the noise that one process would have.
    """

    def __init__(
        self,
        batch: CascadeBatch,
        masker: Masker,
        generator: AnyGenerator,
        settings: TrainerSettings,
        baseline: Baseline | None = None,
        algorithm: Any = None,
        start: Agents | None = None,
        masker_loss: Callable[[Masker], Tensor] | None = None,
    ) -> None:
        """With `start`, it trains copies of those agents instead, with the same anchors.

        `baseline` and `algorithm` replace those that the settings name. `masker_loss` is added to the loss of each
        update. A masker whose rate is 0 gets no gradient at all.
        """
        self.batch, self.reward, self._settings, self._masker_loss = batch, batch.reward, settings, masker_loss
        self._algorithm = CheckedAlgorithm(settings, algorithm)
        self._rng = seed_stage(settings.seed, "reinforce", same_in_all=True)
        self._masker_anchor, self._generator_anchor = masker, generator
        first_masker, first_generator = start or (masker, generator)
        self.agents = self.masker, self.generator = trainable_copy(first_masker), trainable_copy(first_generator)
        words, is_value = len(batch.examples.corpus.vocabulary), self._algorithm.algorithm.needs_values
        self._baseline = baseline or make_baseline(settings, words, batch.device, is_value)
        self._normalizer = Normalizer() if settings.normalize else None
        self._draws = Batches(np.zeros(len(batch.examples)), settings.batch, self._rng, divided=False)
        self.episodes = 0
        self.refresh: CriticRefresh | None = None
        self.guards: Guards | None = None
        self._drawn = np.zeros(0, dtype=np.int64)
        self._rewards = self._values = self._advantages = torch.zeros(0)
        self._rollouts: Rollouts | None = None
        # What sampling has worked out, for the first pass of the objective.
        self._sampled_logits: Tensor | None = None
        self._recording: Recording | None = None
        groups = [
            group | {"lr": rate * group["share"]}
            for agent, rate in ((self.masker, settings.masker_rate), (self.generator, settings.generator_rate))
            for group in rate_groups(agent, agent.pretrained_parameters())
        ]
        self._optimizer = torch.optim.Adam(groups, fused=True)
        self._parallel_loss = processes.parallel(self.loss, self.masker, self.generator)

    def stateful(self) -> Stateful:
        shared = {"masker": self.masker, "generator": self.generator, "optimizer": self._optimizer}
        own: dict[str, Any] = {"draws": self._draws, "baseline": self._baseline, "normalizer": self._normalizer}
        own |= {"refresh": self.refresh} | ({"guards": self.guards} if self.guards else {})
        return Stateful(shared, own | self._algorithm.stateful, self.reward.stateful())

    def examples(self) -> list[dict[str, str]]:
        return self.batch.episodes(torch.zeros(1, dtype=torch.long, device=self.batch.device)).describe()

    def step(self) -> dict[str, float]:
        """One batch of episodes, and `epochs` updates. Gives the figures to log, which are those of the first."""
        loss, figures = self._parallel_loss(next(self._draws))
        self.episodes += len(self.batch) * processes.count()
        figures |= self._update(loss)
        for _ in range(self._settings.epochs - 1):
            self._update(self._parallel_loss(None)[0])
        values = processes.averaged(torch.stack([value.detach().double() for value in figures.values()]))
        numbers = dict(zip(figures, values.tolist(), strict=True))
        if not all(math.isfinite(value) for name, value in numbers.items() if not name.startswith("reward")):
            raise DialogymError(
                f"The gradient is not finite, at a mean reward of {numbers['reward']:.3g}. "
                "Scale the reward down, or lower the learning rates."
            )
        if self.refresh and (self.reward.training.step + 1) % self._settings.refresh_every == 0:
            pairs, responses = self.batch.examples.rows[self._drawn, 0].tolist(), self.batch.episodes().responses
            numbers["critic/loss"] = self.refresh.step(pairs, responses[:: self._settings.samples])
        numbers |= {f"price/{name}": price for name, price in (self.guards.prices if self.guards else {}).items()}
        return {name: value for name, value in numbers.items() if not math.isnan(value) and (name, value) != _NONE}

    def _update(self, loss: Tensor) -> dict[str, Tensor]:
        most = self._settings.clip_norm
        self._optimizer.zero_grad()
        with record_function("step/backward"):
            loss.backward()
        with record_function("step/update"):
            norms = {
                f"{name}/gradient_norm": nn.utils.clip_grad_norm_(agent.parameters(), most).to(self.batch.device)
                for name, agent in (("masker", self.masker), ("generator", self.generator))
            }
            self._optimizer.step()
        return norms

    def loss(self, examples: np.ndarray | None) -> tuple[Tensor, dict[str, Tensor]]:
        """Play `samples` episodes of each example. Gives both agents' loss, and figures about the episodes.

        With no `examples`, it is a further pass over the last episodes.
        """
        if examples is None:
            return self.objective()
        groups, scores = self.roll_out(examples)
        self._rewards, self._rollouts = groups.rewards.flatten(), None
        lead = advantages(self._baseline, self._settings.baseline, groups).flatten().float()
        self._values = (self._rewards - lead).nan_to_num()
        if self._normalizer:
            self._normalizer.update(scores.terms)
        loss, figures = self.objective()
        means = {"reward": scores.total} | {f"reward/{name}": values for name, values in scores.terms.items()}
        figures = {name: values.nanmean() for name, values in means.items()} | figures
        shares = loop.group_figures(self._rewards, scores.terms, self._settings.samples)
        shares["unscored"] = self._rewards.isnan()
        return loss, figures | {name: values.float().mean() for name, values in shares.items()}

    @torch.no_grad()
    def roll_out(self, examples: np.ndarray) -> tuple[Groups, Scores]:
        """Sample and score the episodes, which stay in the batch."""
        batch, settings = self.batch, self._settings
        random_pairs = processes.share(batch.examples.random_pairs(examples, self._rng.random(len(examples))))
        self._drawn = examples = processes.share(examples)
        batch.reset(examples, random_pairs, settings.samples)
        with autocast(batch.device, settings.precision), record_function("step/mask"):
            self._sampled_logits = self._mask_logits(self.masker)
            batch.mask(choose_mask(self._sampled_logits, _uniform(batch.keep)))
        with autocast(batch.device, settings.precision), record_function("step/sample responses"):
            self._respond()
        with record_function("step/reward"):
            scores = batch.score(episodes := batch.episodes())
        rewards = self._training_reward(scores)
        if self.guards and any(self.guards.prices.values()):  # a check sets the first price; until then they are free
            rewards = self._charged(self.guards, rewards, scores.total, episodes)
        greedy = partial(self._greedy_rewards, examples, random_pairs)
        return Groups(rewards.view(len(examples), -1), episodes, greedy), scores

    def _charged(self, guards: Guards, rewards: Tensor, totals: Tensor, episodes: Episodes) -> Tensor:
        """The guards take from the `totals`, of which the `rewards` may be on another scale."""
        texts, samples = (
            zip(episodes.contexts, episodes.queries, episodes.responses, strict=True),
            self._settings.samples,
        )
        played = [Transcript.of_reply(as_dialogue([*turns, query]), reply) for turns, query, reply in texts]
        raw, scaled = (processes.pooled(each).double().cpu().numpy() for each in (totals, rewards))
        taken = raw - guards.charged(raw.reshape(-1, samples), processes.everyones(played), samples).ravel()
        return rewards - rewards.new_tensor(processes.share(taken * np.nanstd(scaled) / (np.nanstd(raw) or 1)))

    def _respond(self) -> None:
        batch, settings, generator = self.batch, self._settings, self.generator
        noise = _uniform(batch.response)
        if isinstance(generator, Generator) and is_worthwhile(generator, settings.precision):
            rare = _uniform(batch.response, DRAWS)
            self._recording = Recording(batch, generator, noise, rare, settings.temperature, settings.samples)
        else:
            play_generator(batch, generator, noise, settings.temperature, repeats=settings.samples)

    def objective(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Both agents' loss on the episodes in the batch, and figures about the agents."""
        batch, settings, real = self.batch, self._settings, self.batch.retrieved_response != PAD
        sampled, recorded = self._sampled_logits, self._recording
        self._sampled_logits = self._recording = None
        with autocast(batch.device, settings.precision), record_function("step/log-probabilities and KL"):
            ours = self._mask_logits(self.masker) if sampled is None else sampled
            logits = ours, self._mask_logits(self._masker_anchor)
            by_word = mask_terms(*(x[..., None] for x in (*logits, batch.keep, real)))
            by_token = recorded.terms(self._generator_anchor) if recorded else self._response_terms()
        masking, responding = (PolicyTerms(*(term.sum(1) for term in terms)) for terms in (by_word, by_token))
        written = torch.cat([real, with_end(batch.response) != PAD], 1)
        loss = self._policy_loss(torch.cat([by_word.log_probability, by_token.log_probability], 1), written)
        # The anchors pull on the policy at the visited states, and not on which states are visited.
        masker_anchor = settings.masker_anchor * self._is_pulled(self.masker, self._masker_anchor)
        generator_anchor = settings.generator_anchor * self._is_pulled(self.generator, self._generator_anchor)
        loss = loss + (masker_anchor * masking.kl + generator_anchor * responding.kl).mean()
        if self._masker_loss and settings.masker_rate:
            loss = loss + self._masker_loss(self.masker)
        words = batch.words.sum().clamp(min=1)
        return loss, {
            "masker/kl": masking.kl.mean(),
            "masker/entropy": masking.entropy.sum() / words,
            "generator/kl": responding.kl.mean(),
            "generator/entropy": responding.entropy.sum() / (written.sum() - real.sum()),
            "length": batch.written.float().mean(),
            "keep_share": batch.keep.sum() / words,
        }

    def _is_pulled(self, agent: nn.Module, anchor: nn.Module) -> bool:
        """At its anchor, the KL's gradient is only rounding. With no advantage beside it, Adam would magnify that."""
        return bool(self._advantages.any()) or not all(map(torch.equal, agent.parameters(), anchor.parameters()))

    def _policy_loss(self, log_probabilities: Tensor, written: Tensor) -> Tensor:
        """The mask is an episode's first turn, and the response its second."""
        batch, settings = self.batch, self._settings
        if self._rollouts is None:  # the first pass
            ids, old = torch.cat([batch.keep, with_end(batch.response)], 1), log_probabilities.detach()
            turns = (torch.arange(ids.shape[1], device=batch.device) >= batch.max_length).long().expand_as(ids)
            rewards = torch.stack([torch.zeros_like(self._rewards), self._rewards], 1)
            given = settings.samples, self._values[:, None].expand_as(old)
            self._rollouts = Rollouts(ids, written, turns, old, old, rewards, *given, clip_range=settings.clip_range)
            self._advantages = self._algorithm.advantages(self._rollouts)
        return self._algorithm.loss(self._rollouts, self._advantages, log_probabilities)

    def _mask_logits(self, masker: Masker) -> Tensor:
        """A query's samples share them."""
        batch, samples = self.batch, self._settings.samples
        inputs = (ids[::samples] for ids in (batch.query, batch.retrieved_query, batch.retrieved_response))
        with torch.set_grad_enabled(masker is self.masker and self._settings.masker_rate > 0):
            return masker(*inputs).repeat_interleave(samples, 0)

    def _response_terms(self) -> PolicyTerms:
        """The tokens were sampled one by one; with gradients, they are scored in one pass: [episodes, tokens]."""
        batch, samples, temperature = self.batch, self._settings.samples, self._settings.temperature
        actions, policy, anchor = with_end(batch.response), self.generator, self._generator_anchor
        mixed, rows, columns = policy.follow(start_generator(batch, policy, repeats=samples), actions)
        with torch.no_grad():
            anchored = anchor.follow(start_generator(batch, anchor, repeats=samples), actions)[0]
        # On the CPU, a few tokens at a time, so that their logits stay in the cache.
        size = _CPU_TOKENS if batch.device.type == "cpu" else len(rows)
        parts = (values.split(size) for values in (mixed, anchored, columns == 0, actions[rows, columns]))
        terms = [
            token_terms(
                policy.policy_logits(ours, first, temperature), anchor.policy_logits(theirs, first, temperature), tokens
            )
            for ours, theirs, first, tokens in zip(*parts, strict=True)
        ]
        empty = torch.zeros(actions.shape, device=batch.device)
        return PolicyTerms(*(empty.index_put((rows, columns), torch.cat(term)) for term in zip(*terms, strict=True)))

    def _training_reward(self, scores: Scores) -> Tensor:
        return self.batch.reward.weigh(self._normalizer(scores.terms)) if self._normalizer else scores.total

    def _greedy_rewards(self, examples: np.ndarray, random_pairs: np.ndarray) -> Tensor:
        batch = CascadeBatch(self.batch.examples, self.batch.reward, self.batch.device, self.batch.subwords)
        batch.reset(examples, random_pairs)
        play_masker(batch, self.masker, None)
        play_generator(batch, self.generator, None)
        return self._training_reward(batch.score())


class CriticRefresh:
    def __init__(self, critic: Critic, corpus: Corpus, settings: Settings) -> None:
        # Two negatives, so that the policy's sample does not crowd out the hard ones.
        settings = settings.model_copy(update={"hard_negatives": max(settings.hard_negatives, 2)})
        self._rng = np.random.default_rng(settings.seed)
        training = training_of(critic, corpus, settings, self._rng)
        self._critic, self._clip_norm = critic.requires_grad_(), settings.clip_norm
        self._optimizer = torch.optim.Adam(critic.parameters(), settings.refresh_rate * critic.usual_rate)
        self._loss = processes.parallel(training.loss, critic)

    def state_dict(self) -> dict[str, Any]:
        parts = {"critic": self._critic.state_dict(), "optimizer": self._optimizer.state_dict()}
        return parts | {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._critic.load_state_dict(state["critic"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._rng.bit_generator.state = state["rng"]

    def step(self, pairs: Sequence[int], generated: Sequence[str]) -> float:
        """One update of the critic, in place. Gives its loss."""
        self._critic.train()
        loss = self._loss(pairs, generated)
        self._optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._critic.parameters(), self._clip_norm)
        self._optimizer.step()
        self._critic.eval()
        return loss.item()


def _uniform(like: Tensor, *more: int) -> Tensor:
    return processes.share(torch.rand(len(like) * processes.count(), like.shape[1], *more, device=like.device))
