"""What `make gpu` runs: the GPU tests, a cascade, a `learn` and the benchmark, in eight minutes and with no download.

It prints a table for docs/results.md. Run it from the top of a checkout. `--rehearse` runs the same steps on the CPU at
a tiny size, to check this file where there is no GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from dialogym.benchmarks.speed import RACERS
from dialogym.errors import DialogymError
from dialogym.files import read_json
from dialogym.models.hub import library

_SECONDS = 8 * 60
_PROMPTS = Path("examples/prompts.txt")
Rows = Iterator[tuple[str, str]]


class Trial:
    """Each part is a process of its own, as a user would start it, and gives rows of the table."""

    def __init__(self, folder: Path, is_rehearsal: bool) -> None:
        self._folder, self._is_rehearsal, self._end = folder, is_rehearsal, time.monotonic() + _SECONDS
        self._device = "cpu" if is_rehearsal else "cuda"
        self._options = ["--device", self._device, *(["--size", "smoke"] if is_rehearsal else [])]

    def tests(self) -> Rows:
        printed = self._run("pytest", "-q", "-m", "gpu", "tests/models/test_devices.py")
        yield "The GPU tests", printed.splitlines()[-1]

    def cascade(self) -> Rows:
        yield "`dialogym cascade`", self._train("cascade")

    def learn(self) -> Rows:
        weights = make_model(self._folder / "model", *((32, 1) if self._is_rehearsal else (512, 8)))
        given = "--model", str(self._folder / "model"), "--prompts", str(_PROMPTS), "--reward", "length"
        yield f"`dialogym learn`, on a random Llama of {weights:,} weights", self._train("learn", *given)

    def benchmark(self) -> Rows:
        trained = ["--run", str(self._folder / "cascade")] if self._is_rehearsal else []
        found = json.loads(self._run("dialogym", "benchmark", "--json", *self._options, *trained))
        yield "To the first step", "{first:.1f} s, and then {later:.1f} s".format(**found["startup"])
        for name, row in found["environments"].items():
            yield f"The twin of {name}", "{twin:,.0f} steps a second, {ratio:.1f} times `SyncVectorEnv`".format(**row)
        for name, label in RACERS.items():
            row = found["trainers"][name] | found["trainers"][name]["curve"][-1]
            yield (
                f"Training: {label}",
                "{episodes_a_second:,.0f} episodes a second, and a gain of {gain:+.2f} ± {error:.2f}".format(**row),
            )
        yield (
            "Our trainer's arithmetic",
            "{share:.1%} of a peak of {peak_gflops:,.0f} GFLOP/s".format(**found["arithmetic"]),
        )

    def _train(self, command: str, *arguments: str) -> str:
        started, out = time.monotonic(), self._folder / command
        self._run("dialogym", command, *arguments, *self._options, "--out", str(out))
        report, seconds = read_json(out / "report.json"), time.monotonic() - started
        before, after = (report[when]["reward"] for when in ("before", "after"))
        return f"The reward goes from {before:.2f} to {after:.2f}, in {seconds:.0f} s"

    def _run(self, *command: str) -> str:
        """Gives what it printed. Its progress and its errors go to the terminal."""
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "DIALOGYM_TEST_DEVICE": self._device}
        left = None if self._is_rehearsal else max(self._end - time.monotonic(), 0)
        try:
            done = subprocess.run(
                [sys.executable, "-m", *command], env=environment, stdout=subprocess.PIPE, text=True, timeout=left
            )
        except subprocess.TimeoutExpired:
            raise DialogymError(f"it was stopped, since the {_SECONDS // 60} minutes were over") from None
        if done.returncode:
            print(done.stdout, file=sys.stderr)
            raise DialogymError(f"it ended with status {done.returncode}; its message is above")
        return done.stdout


def make_model(folder: Path, width: int, layers: int) -> int:
    """Store a random chat model, with a tokenizer that is learned from the example prompts. Gives its size."""
    import tokenizers

    hf, pieces = library(), tokenizers.ByteLevelBPETokenizer()
    pieces.train([str(_PROMPTS)], 1024, special_tokens=["<end>"], show_progress=False)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=8, eos_token_id=0, bos_token_id=0, **sizes)
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def table(title: str, parts: dict[str, Callable[[], Rows]]) -> tuple[str, bool]:
    """In Markdown, and whether every part worked. One that fails gets a row, and the others still run."""
    rows, has_worked = [(title, "Result"), ("---", "---")], True
    for place, (name, part) in enumerate(parts.items(), 1):
        print(f"Part {place} of {len(parts)}: {name}", file=sys.stderr, flush=True)
        try:
            rows += part()
        except DialogymError as error:
            rows, has_worked = [*rows, (name, f"**Failed**: {error}")], False
    return "\n".join(f"| {label} | {text} |" for label, text in rows), has_worked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size")
    is_rehearsal = parser.parse_args().rehearse
    if not (is_rehearsal or torch.cuda.is_available()):
        sys.exit(f"Error: PyTorch {torch.__version__} finds no CUDA GPU here, so nothing was measured.")
    if not _PROMPTS.is_file():
        sys.exit(f"Error: There is no {_PROMPTS}. Run this from the top of a checkout.")
    title = "A rehearsal on the CPU" if is_rehearsal else torch.cuda.get_device_name()
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder), is_rehearsal)
        parts = {part.__name__: part for part in (trial.tests, trial.cascade, trial.learn, trial.benchmark)}
        text, has_worked = table(f"{title}, with PyTorch {torch.__version__}", parts)
    print(text)
    sys.exit(0 if has_worked else 1)


if __name__ == "__main__":
    main()
