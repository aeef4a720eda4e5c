"""CAS: the cascade, pretrained and then trained by reinforcement learning, within the others' budget."""

from collections.abc import Mapping, Sequence
from typing import Any

from dialogym.agents.assessment import LiveCheck
from dialogym.agents.cascade import Cascade
from dialogym.agents.preparation import Run, prepare
from dialogym.agents.reinforcement import reinforce
from dialogym.models.masker import Masker
from dialogym.rewards.mix import parse_terms
from dialogym.runs.resources import critic_part
from dialogym.systems.skeleton_paper.mmi import inverse_model
from dialogym.systems.system import Reply, System
from dialogym.systems.workshop import Workshop


class Cas(System):
    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        settings, resources = workshop.settings, workshop.resources
        self.updates = settings.generator_steps
        pretraining = (settings.generator_steps - settings.steps) * workshop.batch_size()
        self.pairs = pretraining + settings.steps * settings.batch
        self.helper_updates = settings.masker_steps + (0 if settings.critic else settings.critic_steps)
        if not resources.folder.has("trained"):
            self._train()
        self.cascade = Cascade(resources, workshop.retriever)

    def _run(self) -> Run:
        return Run(self.workshop.resources, parse_terms(self.workshop.settings.reward), None, self.workshop.progress)

    def _train(self) -> None:
        run, settings = self._run(), self.workshop.settings
        if any(term.source in ("mmi", "fluency") for term in run.terms):
            inverse_model(self.workshop)  # a comparison's is tuned from Seq2Seq, and not from this generator
        skipped = ["pretrained/inverse", *([critic_part(settings.recipe)] if settings.critic else [])]
        prepare(run.resources, run.progress, skipped, settings.generator_steps - settings.steps)
        reinforce(run)

    def respond(self, queries: Sequence[str]) -> Sequence[Reply]:
        return self.cascade.answers(queries)

    def log_likelihood(self, queries: Sequence[str], responses: Sequence[str]) -> Sequence[float] | None:
        drafts = self.cascade.drafts(queries, [self.cascade.retrieve(query)[0] for query in queries])
        return self.cascade.log_likelihood(queries, [draft["skeleton"] for draft in drafts], responses)

    def maskers(self) -> Mapping[str, Masker]:
        return {"cas": self.cascade.masker, "cas, pretrained": self.workshop.resources.masker}

    def findings(self) -> Mapping[str, Any]:
        resources, check = self.workshop.resources, LiveCheck(self._run())
        check.at(0, resources.masker, resources.generator)
        check.at(resources.settings.steps, self.cascade.masker, self.cascade.generator)
        return {"warnings": check.warnings, "reinforcement_updates": resources.settings.steps}
