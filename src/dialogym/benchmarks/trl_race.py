"""Our trainer against TRL's RLOO, with the same language model, prompts, reward, batch and lengths."""

import copy
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np

from dialogym.agents.reinforce import Reinforce
from dialogym.benchmarks.arithmetic import now
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_masker
from dialogym.errors import DialogymError, import_extra
from dialogym.models.causal import CausalLm, prompt
from dialogym.models.devices import uniform
from dialogym.models.fitting import PRETRAINED_RATE
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix
from dialogym.runs.resources import Resources

WARM_UP = 2


def check(resources: Resources) -> None:
    import_extra("trl", "trl")
    if resources.settings.generator in ("lstm", "rgrw") or resources.settings.lora_rank:
        raise DialogymError(
            "The race with TRL needs a tuned causal model, without LoRA. Give as --run the folder of: "
            "dialogym cascade --generator distilbert/distilgpt2"
        )


def race(resources: Resources, steps: int, progress: Progress) -> dict[str, Any]:
    """Episodes a second, after two steps that are not timed. Ours trains the masker as well."""
    mix = Mix(resources.settings.reward, resources)
    examples = Examples.of(resources.corpus, resources.neighbours, "train")
    examples = examples.sample((steps + WARM_UP) * resources.settings.batch)
    core = CascadeBatch(examples, mix, resources.device, resources.subwords)
    trainer, ends = Reinforce(core, resources.masker, resources.generator, resources.settings), []
    for _ in progress.track("Time our trainer", range(steps + WARM_UP), steps + WARM_UP):
        trainer.step()
        ends.append(now(core.device))
    episodes = steps * len(core)
    del trainer
    times = {"ours": ends, "trl": _rloo(resources, core, steps + WARM_UP, progress)}
    speeds = {name: episodes / (ends[-1] - ends[WARM_UP - 1]) for name, ends in times.items()}
    return speeds | {"ratio": speeds["ours"] / speeds["trl"], "model": resources.settings.generator}


def _rloo(resources: Resources, core: CascadeBatch, steps: int, progress: Progress) -> list[float]:
    settings, generator = resources.settings.model_copy(update={"steps": steps}), resources.generator
    assert isinstance(generator, CausalLm)
    every = np.arange(len(core.examples))
    core.reset(every, every)
    play_masker(core, resources.masker, uniform(core.keep))
    given = core.episodes()
    prompts = [*map(prompt, given.queries, given.skeletons)]
    data = {"prompt": prompts, "query": given.queries, "reference": given.references}

    def reward(completions: list[str], query: list[str], reference: list[str], **_: Any) -> list[float | None]:
        return core.reward(core.reward.episodes(queries=query, responses=completions, references=reference)).tolist()

    own = {"beta": settings.generator_anchor, "learning_rate": settings.generator_rate * PRETRAINED_RATE}
    own["max_completion_length"] = core.response_length
    model = copy.deepcopy(generator.model).requires_grad_()
    return time_trl("RLOO", model, generator.subwords.tokenizer, reward, data, settings, progress, **own)


def time_trl(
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
    kind, configuration = {"RLOO": (trl.RLOOTrainer, trl.RLOOConfig), "GRPO": (trl.GRPOTrainer, trl.GRPOConfig)}[
        algorithm
    ]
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
