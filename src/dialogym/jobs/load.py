"""`dialogym.load`: any run, or anything else that names a policy, as a `Policy`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dialogym.agents.cascade import Cascade, starting_agents
from dialogym.corpus.dialogues import turns_of
from dialogym.errors import DialogymError
from dialogym.jobs.compare import open_system
from dialogym.jobs.learn import load_learned
from dialogym.models.devices import autocast
from dialogym.policies.naming import open_policy
from dialogym.policies.policy import Policy, copied_dialogues
from dialogym.progress import SILENT, Progress
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import Resources
from dialogym.systems.records import ComparisonFolder
from dialogym.systems.system import replies_of
from dialogym.trust import trusting

_BATCH = 128
_OF_CHAT_MODELS = {"max_new_tokens", "temperature"}


class QueryPolicy:
    """A cascade or a compared system, which reads the turns of a dialogue and no system message."""

    def __init__(self, answer: Callable[[Sequence[Sequence[str]]], list[dict[str, str]]], batch: int) -> None:
        self._answer, self._batch = answer, batch

    def respond(self, dialogues: Sequence[Any]) -> list[str]:
        return [texts["response"] for texts in self.explain(dialogues)]

    def explain(self, dialogues: Sequence[Any]) -> list[dict[str, str]]:
        """Each `response`, with any `retrieved_query`, `retrieved_response` and `skeleton` that led to it."""
        talks = [turns_of(dialogue) or [""] for dialogue in copied_dialogues(dialogues)]
        starts = range(0, len(talks), self._batch)
        return [texts for start in starts for texts in self._answer(talks[start : start + self._batch])]


def load(
    run: Any = None,
    stage: str = "after",
    *,
    system: str | None = None,
    trust_code: bool = False,
    progress: Progress = SILENT,
    **settings: Any,
) -> Policy:
    """The agent of a run, `"after"` or `"before"` its training. It decodes as the run's `samples.jsonl` did.

    With no `run`, it is the starter cascade. Of a comparison, it is the one called `system`, which needs `trust_code`
    if someone else named its code. `run` may also be a Hugging Face model, `file.py:name` or `MODEL@URL`.
    `settings`, such as `device`, `beam` or `max_new_tokens`, replace the run's own.
    """
    if stage not in ("before", "after"):
        raise DialogymError(f'The stage is "before" or "after" the training, and not {stage!r}.')
    folder = run_folder(run)
    is_comparison = folder is not None and ComparisonFolder.is_at(folder.path)
    if system and not is_comparison:
        raise DialogymError("--system needs the folder of a comparison, as in: dialogym chat runs/all --system jnt")
    if stage == "before" and (folder is None or is_comparison):
        raise DialogymError(f"Only a run of cascade, sb3 or learn has a stage before its training, and {run} is none.")
    if "beam" in settings and (folder is None or folder.command == "learn"):
        raise DialogymError(f"Only a cascade or a compared system has a beam, and {run} is neither.")
    if folder is None:
        try:
            return open_policy(run, **settings)
        except DialogymError as error:
            if str(error).startswith("Cannot download") and not os.path.exists(run):
                error.args = (f"There is no folder {run}. {error}",)  # it may be a mistyped run, and no model's name
            raise
    if folder.command == "rank":
        raise DialogymError(f"{run} is a ranking, and has no agent. Its episodes are in {folder.path / 'episodes'}.")
    if folder.command == "learn":
        return load_learned(folder.path, stage, **settings)
    for name in _OF_CHAT_MODELS & settings.keys():
        raise DialogymError(f"{name} is for a chat model. A cascade decodes by beam search: give it a beam instead.")
    if is_comparison:
        with trusting(trust_code):
            opened = open_system(folder.path, system, progress, **settings)
        return QueryPolicy(partial(replies_of, opened), opened.chunk)
    resources = Resources.open(folder.path, progress, **settings)
    if stage == "after" and not folder.is_starter:
        folder.part("trained")  # a stopped run must not pass for a trained one
    cascade = Cascade(resources, agents=starting_agents(resources) if stage == "before" else None)
    return QueryPolicy(autocast(resources.device, resources.settings.precision)(cascade.answers), _BATCH)


def run_folder(name: Any) -> RunFolder | None:
    """The run that `name` stands for, or None if it names another kind of policy. A mistyped path is an error."""
    if name is None:
        return RunFolder.open(None)
    if not isinstance(name, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        is_model = (path / "config.json").is_file() and not (path / "run.json").is_file()
        return None if is_model else RunFolder.open(path)
    is_path = ":" not in str(name) and path.suffix != ".py" and len(path.parts) > 1 and os.path.isdir(path.parts[0])
    return RunFolder.open(path) if is_path else None
