"""`dialogym.rank`: any policies on the same scenarios of one environment, and files of episodes beside them."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.messages import is_empty, row_of
from dialogym.corpus.records import read_rows
from dialogym.corpus.rows import number_in
from dialogym.corpus.transcripts import Transcript, Turn
from dialogym.envs.rollout import BATCH, Player, Written, open_agent, play_numbered
from dialogym.envs.scenario import open_scenario
from dialogym.envs.settings import RankSettings
from dialogym.envs.text import TextTask
from dialogym.errors import DialogymError
from dialogym.files import read_manifest, write_json, write_manifest, write_text
from dialogym.jobs.launch import Launch, launch
from dialogym.jobs.load import run_folder
from dialogym.metrics.ranking import ranking
from dialogym.plugins import spec_of
from dialogym.policies.server import ServerPolicy
from dialogym.progress import Progress
from dialogym.reports.plots import png
from dialogym.reports.ranking import ranking_plot
from dialogym.runs.folder import file_stem

FORMAT_VERSION = 1
Row = dict[str, Any]
_TABLE = re.compile(r"[^:]*\.(jsonl?|[ct]sv|parquet|arrow|gz|xz|bz2|zip)", re.IGNORECASE)


def rank(*policies: Any, progress: Progress | None = None, **options: Any) -> dict[str, Any]:
    """Do what the `rank` command does, and return `ranking.json` with the run's folder under `"run"`.

    A policy, the `partner` and a reward may be objects, `prompts` a list, and `env` a subclass of `Scenario`. The other
    keywords are `out`, `resume`, `config` and the fields of `RankSettings`. Objects of one class are numbered, as `#2`.
    """
    names = [str(each) if isinstance(each, str | os.PathLike) else spec_of(each) for each in policies]
    places = [n for n, each in enumerate(policies) if not isinstance(each, str | os.PathLike)]
    names = [f"{name}#{n + 1}" if n in places and name in names[:n] else name for n, name in enumerate(names)]
    objects = {names[n]: policies[n] for n in places}
    with launch("rank", options | {"policies": names or None}, progress) as start:
        settings: RankSettings = start.settings(RankSettings)
        _check(settings)
        start.adopt(settings)
        played = [name for name in settings.policies if not _is_file(name)]
        episodes = {name: _read_episodes(name) for name in settings.policies if name not in played}
        contest = _Contest(start, settings) if played else None
        mark, digest = start.folder.path / "rank.json", contest.digest if contest else 0
        if start.is_resumed and read_manifest(mark, "rank", FORMAT_VERSION)["scenarios"] != digest:
            raise DialogymError(f"The scenarios have changed since {mark.parent} was started. Choose another --out.")
        files = {name: start.folder.path / "episodes" / f"{file_stem(name)}.jsonl" for name in settings.policies}
        episodes |= {name: _finished(files[name]) for name in played}
        openers = {n: contest.opener(objects.get(n, n)) for n in played if contest and contest.left(episodes[n])}
        start.begin(settings, lambda path: write_manifest(path / mark.name, "rank", FORMAT_VERSION, scenarios=digest))
        for name, rows in episodes.items():
            _store(files[name], rows)
            for new in contest.play(name, openers.pop(name)(), rows) if contest and name in openers else ():
                _store(files[name], new, append=True)
                rows += new
        result = ranking({name: episodes[name] for name in settings.policies})
        for name, figures in result["policies"].items():
            figures["file"] = files[name].relative_to(start.folder.path).as_posix()
        write_json(start.folder.path / "ranking.json", result)
        (plot := start.folder.path / "ranking.png").unlink(missing_ok=True)  # in someone's folder, it may be a link
        plot.write_bytes(png(ranking_plot(result)))
        return result | {"run": str(start.folder.path)}


def _check(settings: RankSettings) -> None:
    if not (names := settings.policies):
        raise DialogymError("Name the policies to rank, as in: dialogym rank expert novice --env Booking-v0")
    if twice := [name for name in names if names.count(name) > 1]:
        raise DialogymError(f"Two of the policies are called {twice[0]}. Give each once.")
    if not settings.env and (played := [name for name in names if not _is_file(name)]):
        raise DialogymError(f"{played[0]} is no file of episodes, so it needs a task to play, as in --env Booking-v0.")


def _is_file(name: str) -> bool:
    return name == "-" or bool(_TABLE.fullmatch(name)) or (os.path.isfile(name) and not name.endswith(".py"))


class _Contest:
    """The environment and the episodes that every policy plays. The constructor makes every check of them."""

    def __init__(self, start: Launch, settings: RankSettings) -> None:
        make, progress = open_scenario(start.option(settings, "env")), start.display
        self._settings, self._progress = settings, progress
        arguments: dict[str, Any] = {"user": "test" if make().defines("start") else "train"}
        arguments |= settings.environment_arguments() | start.given_terms
        arguments |= {name: own for name, own in start.objects.items() if name != "env"}
        task = TextTask(1, make, device=settings.device, **arguments)
        self._conversations, self._prompts = task.conversations, task.prompts
        numbers = np.random.default_rng(settings.seed).permutation(len(task.prompts))[: settings.episodes]
        if len(numbers) < settings.episodes:
            progress.note(f"The environment has only {len(numbers):,} scenarios, and each policy plays them all.")
        self._episodes = [(number, trial) for number in sorted(numbers.tolist()) for trial in range(settings.trials)]
        chosen = [task.prompts[number] for number in numbers.tolist()]
        self.digest = _hashed(chosen)
        task.conversations.try_rewards(chosen, progress)
        task.conversations.try_partner(chosen)

    def left(self, rows: Sequence[Row]) -> list[tuple[int, int]]:
        done = {(row["task_id"], row["trial"]) for row in rows}
        return [episode for episode in self._episodes if episode not in done]

    def opener(self, spec: Any) -> Callable[[], Any]:
        """Scripts, code and servers are opened now, so that a mistake shows at once. A model waits for its turn."""
        settings = self._settings
        decoding = settings.device, settings.max_new_tokens, settings.temperature
        opening = partial(open_agent, spec, self._conversations.make, *decoding)
        if isinstance(spec, str) and ":" not in spec and (run_folder(spec) or "/" in spec or os.path.isdir(spec)):
            return opening
        policy = opening()
        return lambda: policy

    def play(self, name: str, policy: Any, rows: Sequence[Row]) -> Iterator[list[Row]]:
        """The episodes that `rows` lack, a batch at a time. Once a whole batch fails, the rest count as failed."""
        left, player = self.left(rows), _ServerPlayer(policy) if isinstance(policy, ServerPolicy) else policy
        self._progress.start(f"Play {name}", len(self._episodes), len(rows))
        while left:
            batch, left = left[:BATCH], left[BATCH:]
            played = play_numbered(player, self._conversations, self._prompts, batch, self._settings.seed)
            new = [_row(transcript, *episode) for transcript, episode in zip(played, batch, strict=True)]
            if all(row["error"] for row in new):
                unplayed: Row = {"reward": None, "success": None, "error": new[-1]["error"], "messages": []}
                new, left = new + [{"task_id": number, "trial": trial} | unplayed for number, trial in left], []
            self._progress.advance(len(new))
            yield new


class _ServerPlayer(Player):
    def write(self, dialogues: list[Dialogue], seeds: list[int], earlier: list[list[Turn]]) -> Sequence[Written]:
        return self.policy.attempts(dialogues, seeds)


def _row(transcript: Transcript, number: int, trial: int) -> Row:
    """In the form that `_read_episodes` takes."""
    row = transcript.row(number)
    named = {"task_id": row.pop("prompt"), "trial": trial, "messages": row.pop("conversation")}
    error = transcript.agent_error or (transcript.partner_error and f"The partner failed: {transcript.partner_error}")
    ends = {"success": row["figures"].get("success"), "error": error, "prompt_hash": _hashed([transcript.prompt])}
    return named | row | ends


def _hashed(prompts: Sequence[Dialogue]) -> int:
    return zlib.crc32(json.dumps([(each, each.extras) for each in prompts], default=str).encode())


def _read_episodes(path: str) -> list[Row]:
    """With no column `success`, a reward of 1 is a success, unless some reward is outside 0 to 1."""
    rows = []
    for place, record in read_rows(path, ("task_id", "reward")):
        row = row_of(record) if isinstance(record, Mapping) else {}
        if is_empty(row.get("task_id")) or "reward" not in row:
            found = ", ".join(map(repr, row)) or "no column"
            raise DialogymError(f'{place}: expected an episode with "task_id" and "reward", and found {found:.200}.')
        for name in {"reward", "success"} & row.keys():
            row[name] = None if is_empty(row[name]) else number_in(row[name], place, name)
        rows.append(row)
    if not rows:
        raise DialogymError(f"{path} holds no episode.")
    is_share = all(0 <= (row["reward"] or 0) <= 1 for row in rows)
    return [row | {"success": row.get("success", row["reward"] if is_share else None)} for row in rows]


def _finished(file: Path) -> list[Row]:
    """What a stopped run has stored, without the episodes that failed or a line that is only half written."""
    rows = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError, TypeError, KeyError):
            rows += [] if (row := json.loads(line))["error"] else [row]
    return rows


def _store(file: Path, rows: Sequence[Row], append: bool = False) -> None:
    lines = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    text = lines.encode(errors="replace").decode()  # no file takes half an emoji
    if append and file.exists():
        with file.open("a", encoding="utf-8") as stream:
            stream.write(text)
    elif rows or file.exists():
        file.parent.mkdir(exist_ok=True)
        write_text(file, text)
