"""Our trainers against TRL's, and `learn` against an earlier revision of itself. All sides get the same task."""

import copy
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np

from dialogym.agents.learner import Learner
from dialogym.agents.reinforce import Reinforce
from dialogym.agents.settings import LearnSettings
from dialogym.benchmarks.arithmetic import now, peak, peak_memory
from dialogym.corpus.dialogues import as_dialogue
from dialogym.corpus.transcripts import rewards_of
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_masker
from dialogym.envs.chat import Chat
from dialogym.envs.conversations import Conversations
from dialogym.envs.rollout import play_held_out
from dialogym.errors import DialogymError, import_extra
from dialogym.files import read_json, read_text, write_text
from dialogym.metrics.significance import Estimate
from dialogym.models.causal import CausalLm, prompt
from dialogym.models.chat import ChatModel
from dialogym.models.devices import pick_dtype, seed_stage, uniform
from dialogym.models.fitting import PRETRAINED_RATE
from dialogym.models.hub import fetch
from dialogym.models.lora import add_lora
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix
from dialogym.rewards.trl import to_trl
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import Resources

_WARM_UP = 1  # steps that are not timed
_PROMPTS, _HELD_OUT_A_STEP = 150, 10


def check_rloo(resources: Resources) -> None:
    import_extra("trl", "trl")
    if resources.settings.generator in ("lstm", "rgrw") or resources.settings.lora_rank:
        raise DialogymError(
            "The race with TRL needs a tuned causal model, without LoRA. Give as --run the folder of: "
            "dialogym cascade --generator distilbert/distilgpt2"
        )


def against_rloo(resources: Resources, steps: int, progress: Progress) -> dict[str, Any]:
    """The episodes a second of the cascade's trainer, which trains the masker as well, and of TRL's."""
    settings, generator = resources.settings.model_copy(update={"steps": steps + _WARM_UP}), resources.generator
    assert isinstance(generator, CausalLm)
    examples = Examples.of(resources.corpus, resources.neighbours, "train").sample(settings.steps * settings.batch)
    batch = CascadeBatch(examples, Mix(settings.reward, resources), resources.device, resources.subwords)
    trainer, ours = Reinforce(batch, resources.masker, generator, settings), []
    for _ in progress.track("Time our trainer", range(settings.steps), settings.steps):
        trainer.step()
        ours.append(now(batch.device))
    del trainer

    def reward(completions: list[str], query: list[str], reference: list[str], **_: Any) -> list[float | None]:
        return batch.reward(batch.reward.episodes(queries=query, responses=completions, references=reference)).tolist()

    batch.reset(every := np.arange(len(examples)), every)
    play_masker(batch, resources.masker, uniform(batch.keep))
    given, model = batch.episodes(), copy.deepcopy(generator.model).requires_grad_()
    prompts = [*map(prompt, given.queries, given.skeletons)]
    data = {"prompt": prompts, "query": given.queries, "reference": given.references}
    own = {"beta": settings.generator_anchor, "learning_rate": settings.generator_rate * PRETRAINED_RATE}
    own["max_completion_length"] = batch.response_length
    theirs = _time_trl("RLOO", model, generator.subwords.tokenizer, reward, data, settings, progress, **own)
    speeds = {name: _speeds(settings, ends)["episodes_a_second"] for name, ends in (("ours", ours), ("trl", theirs))}
    return speeds | {"ratio": speeds["ours"] / speeds["trl"], "model": settings.generator}


class ChatRace:
    """Each side trains for `settings.steps` on the corpus's queries, and its gain is on others. Steps are timed."""

    def __init__(self, resources: Resources, settings: LearnSettings, progress: Progress) -> None:
        def queries(split: str, count: int) -> list[str]:
            pairs = np.random.default_rng(0).permutation(resources.corpus.split(split))[:count]
            return list(dict.fromkeys(resources.corpus.query(int(pair)) for pair in pairs))

        self._settings, self._device, self._progress = settings, resources.device, progress
        self._train = queries("train", _PROMPTS)
        self._held_out = queries("test", min(_HELD_OUT_A_STEP * settings.steps, settings.test_episodes))
        self._conversations = Conversations(Chat, Mix(settings.reward, resources.device, critic=settings.critic))

    def run(self, revision: str = "") -> dict[str, Any]:
        """The ratios are of tokens a second. With a git `revision`, its `learn` takes part too."""
        with tempfile.TemporaryDirectory() as folder:
            source = _checked_out(revision, Path(folder)) if revision else None
            sides = {"ours": self._ours(), "trl": self._trl()} | ({"revision": self._earlier(source)} if source else {})
        for side in sides.values():
            side["ratio"] = sides["ours"]["tokens_a_second"] / side["tokens_a_second"]
        return sides | {"ratio": sides["trl"]["ratio"], "model": self._settings.model, "steps": self._settings.steps}

    def _ours(self) -> dict[str, Any]:
        settings, steps = self._settings, []
        seed_stage(settings.seed, "lora")
        given = settings.precision, settings.max_new_tokens, settings.temperature, settings.lora_rank
        policy = ChatModel.open(settings.model, self._device, *given)
        self._before = self._rewards(policy, "Evaluate before training")
        learner = Learner(policy, self._conversations, [*map(as_dialogue, self._train)], settings)
        assert policy.frozen
        for _ in self._progress.track("Time our trainer", range(settings.steps), settings.steps):
            tied, tokens = learner.step()["tied_groups"], sum(len(each.turns[0].ids) for each in learner.played)
            steps.append((now(self._device), tokens, policy.frozen.operations, tied))
        ends, counts, operations, ties = zip(*steps, strict=True)
        rate = (operations[-1] - operations[_WARM_UP - 1]) / (ends[-1] - ends[_WARM_UP - 1])
        figures = {"memory_gb": peak_memory(self._device), "tied_groups": float(np.mean(ties[_WARM_UP:]))}
        most = peak(self._device, settings.precision)
        figures |= {"peak_gflops": most / 1e9, "share_of_peak": rate / most}
        return _speeds(settings, ends, counts) | self._gain(policy) | figures

    def _trl(self) -> dict[str, Any]:
        """It trains LoRA weights as peft makes them, on the model as transformers loads it."""

        def reward(completion_ids: list[list[int]], **given: Any) -> Any:
            counts.append(sum(map(len, completion_ids)))
            return score(completion_ids=completion_ids, **given)

        settings, counts, score = self._settings, list[int](), to_trl(self._conversations.reward)
        model, tokenizer = fetch(settings.model, "causal", dtype=pick_dtype(self._device, settings.precision))
        seed_stage(settings.seed, "lora")
        trained = add_lora(model.to(self._device), settings.lora_rank)
        own = {"max_completion_length": settings.max_new_tokens, "beta": settings.anchor}
        own["learning_rate"], data = settings.rate, {"prompt": [list(as_dialogue(text)) for text in self._train]}
        ends = _time_trl("GRPO", trained, tokenizer, reward, data, settings, self._progress, **own)
        policy = ChatModel(model, tokenizer, settings.precision, settings.max_new_tokens, settings.temperature)
        return _speeds(settings, ends, counts) | self._gain(policy)

    def _earlier(self, source: Path) -> dict[str, Any]:
        """That revision's own command, in a process of its own and at its own default precision."""
        settings, out = self._settings, source / "run"
        for name, texts in (("train.txt", self._train), ("test.txt", self._held_out)):
            write_text(source / name, "\n".join(texts))
        options = settings.model_dump(include={"model", "size", "steps", "seed", "device", "critic", "rate", "anchor"})
        options |= {"prompts": source / "train.txt", "test-prompts": source / "test.txt", "test-episodes": 1}
        options |= {"check-every": 10**6, "checkpoint-seconds": 10**6, "out": out}
        flags = [f"--{name}={value}" for name, value in [*options.items(), *(("reward", r) for r in settings.reward)]]
        with self._progress.single("Run the other revision"):
            _call([sys.executable, "-m", "dialogym", "learn", *flags], PYTHONPATH=str(source / "src"))
        rows = [row for row in RunFolder(out).read_lines("metrics.jsonl") if "length" in row]
        counts = [round(row["length"] * settings.batch * settings.samples) for row in rows]
        report, stored = read_json(out / "report.json"), tomllib.loads(read_text(out / "config.toml"))
        gain = {
            "gain": report["after"]["reward"] - report["before"]["reward"],
            "error": report["change_errors"]["reward"],
        }
        return _speeds(settings, [row["seconds"] for row in rows], counts) | gain | {"precision": stored["precision"]}

    def _rewards(self, policy: ChatModel, stage: str) -> np.ndarray:
        self._progress.start(stage, len(self._held_out))
        prompts = [*map(as_dialogue, self._held_out)]
        return rewards_of(play_held_out(policy, self._conversations, prompts, 1, self._settings.seed, self._progress))

    def _gain(self, policy: ChatModel) -> dict[str, Any]:
        gains = self._rewards(policy, "Evaluate after training") - self._before
        gain = Estimate.of(gains[~np.isnan(gains)])
        return {"gain": gain.mean, "error": gain.error, "precision": policy.precision}


def _speeds(settings: Any, ends: Sequence[float], counts: Sequence[int] = ()) -> dict[str, Any]:
    """From when each step ended, and how many tokens it generated."""
    seconds, tokens = ends[-1] - ends[_WARM_UP - 1], sum(counts[_WARM_UP:])
    episodes = (len(ends) - _WARM_UP) * settings.batch * settings.samples
    return {"episodes_a_second": episodes / seconds, "tokens": tokens, "tokens_a_second": tokens / seconds}


def _checked_out(revision: str, folder: Path) -> Path:
    """The revision's files, with its packages under src/ as they would be installed."""
    if not Path("src/dialogym").is_dir():
        raise DialogymError("--against takes its code from git. Run this from the top of a clone of Dialogym.")
    _call(["git", "archive", f"--output={folder / 'code.zip'}", "--end-of-options", revision])
    shutil.unpack_archive(folder / "code.zip", folder)
    homes = tomllib.loads(read_text(folder / "pyproject.toml"))["tool"]["setuptools"]["package-dir"]
    for package, home in homes.items():
        (folder / home).rename(folder.joinpath("src", *package.split(".")))
    return folder


def _call(command: list[str], **variables: str) -> None:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise DialogymError(f"The revision of --against could not be run: {done.stderr.strip().rpartition(chr(10))[2]}")


def _time_trl(
    algorithm: str, model: Any, tokenizer: Any, reward: Any, data: Any, settings: Any, progress: Progress, **own: Any
) -> list[float]:
    """When each step of one of TRL's trainers ended. `own` has more of its configuration."""
    import datasets
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now(model.device))
            progress.advance()

    progress.start(f"Time TRL's {algorithm}", settings.steps)
    kind, configuration = getattr(trl, f"{algorithm}Trainer"), getattr(trl, f"{algorithm}Config")
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        config = configuration(
            output_dir=folder,
            max_steps=settings.steps,
            per_device_train_batch_size=settings.batch * settings.samples,
            num_generations=settings.samples,
            temperature=settings.temperature,
            lr_scheduler_type="constant",
            seed=settings.seed,
            use_cpu=model.device.type == "cpu",
            bf16=settings.precision == "bf16",
            gradient_checkpointing=False,  # TRL's default trades speed for memory, as dropout would waste time
            disable_dropout=True,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **own,
        )
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
        dataset = datasets.Dataset.from_dict(data)
        kind(model, reward, config, dataset, processing_class=tokenizer, callbacks=[Clock()]).train()
    return ends
