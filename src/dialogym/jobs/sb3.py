"""Training one agent with Stable-Baselines3, in the same kind of run as `dialogym.train` makes."""

from typing import Any

from dialogym.agents.assessment import LiveCheck, finish
from dialogym.agents.cascade import save_trained
from dialogym.agents.preparation import Run
from dialogym.agents.sb3_policies import from_pretrained
from dialogym.agents.sb3_training import Sb3Trainer
from dialogym.envs.sb3 import DialogueVecEnv
from dialogym.jobs.sb3_settings import Sb3Settings
from dialogym.jobs.start import start_run
from dialogym.models.generator import Generator
from dialogym.models.masker import Masker
from dialogym.progress import Progress
from dialogym.rewards.mix import RewardSpec
from dialogym.runs.resources import Resources
from dialogym.settings import RewardSettings


def train_sb3(*, progress: Progress | None = None, **options: Any) -> dict[str, Any]:
    """Do what the `sb3` command does. It takes the keywords of `dialogym.train` and those of `Sb3Settings`."""
    with start_run("sb3", options, progress, Sb3Settings) as run:
        if not run.resources.folder.has("trained"):
            _learn(run)
        return finish(run)


def make_trainer(resources: Resources, settings: Sb3Settings, reward: RewardSpec) -> Sb3Trainer:
    from stable_baselines3 import A2C, PPO  # after `sb3_policies`, which says what to install

    env = DialogueVecEnv(
        settings.env,
        settings.slots,
        **(settings.of(RewardSettings) | {"reward": reward}),
        run=resources.folder.path,
        generator="lstm",
        recipe=settings.recipe,
        retrieval=settings.retrieval,
        temperature=settings.temperature,
        device=resources.device,
    )
    agent = "generator" if settings.env == "dialogym/Response-v0" else "masker"
    arguments: dict[str, Any] = {
        "n_steps": settings.rollout,
        "learning_rate": getattr(settings, f"{agent}_rate"),
        "ent_coef": getattr(settings, f"{agent}_anchor"),
        "normalize_advantage": True,
        "max_grad_norm": settings.clip_norm,
        "seed": settings.seed,
    }
    if settings.algorithm == "a2c":
        return Sb3Trainer(from_pretrained(A2C, env, use_rms_prop=False, **arguments))
    arguments |= {"batch_size": settings.minibatch, "n_epochs": settings.epochs, "clip_range": settings.clip_range}
    return Sb3Trainer(from_pretrained(PPO, env, **arguments))


def agents_of(trainer: Sb3Trainer, resources: Resources) -> tuple[Masker, Generator]:
    """The learning agent and its frozen partner, in the cascade's order."""
    network: Any = trainer.model.policy.network
    return (network, resources.lstm) if isinstance(network, Masker) else (resources.masker, network)


def _learn(run: Run) -> None:
    resources, progress, settings = run.resources, run.progress, run.resources.settings
    assert isinstance(settings, Sb3Settings)
    trainer = make_trainer(resources, settings, run.terms)
    env: Any = trainer.model.env
    check = LiveCheck(run, env.task.core.reward)
    agents = agents_of(trainer, resources)
    progress.start(f"{settings.algorithm.upper()} on {settings.env.removeprefix('dialogym/')}", settings.steps)
    progress.log(0, check.at(0, *agents) | {"episodes": 0})
    for step in range(1, settings.steps + 1):
        figures = trainer.step()
        progress.log(step, figures | check.at(step, *agents) | {"episodes": trainer.episodes})
        if trainer.finished:
            progress.show(trainer.finished)
        progress.advance()
    trainer.model.save(resources.folder.path / "model.zip")
    save_trained(resources.folder, *agents)
