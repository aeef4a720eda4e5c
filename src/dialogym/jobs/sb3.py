"""Training one agent with Stable-Baselines3, in the same kind of run as `dialogym.train` makes."""

from statistics import fmean
from typing import Any

import torch

from dialogym.agents.cascade import save_trained
from dialogym.agents.cascade_training import final_report, train_agents
from dialogym.agents.sb3_policies import from_pretrained
from dialogym.agents.settings import Sb3Settings
from dialogym.corpus.text import tokenize
from dialogym.envs.sb3 import DialogueVecEnv
from dialogym.jobs.cascade import start_run
from dialogym.progress import Progress
from dialogym.rewards.mix import RewardSpec
from dialogym.runs.checkpoints import Stateful
from dialogym.runs.resources import Resources
from dialogym.settings import RewardSettings


def train_sb3(*, progress: Progress | None = None, **options: Any) -> dict[str, Any]:
    """Do what the `sb3` command does. It takes the keywords of `dialogym.train` and those of `Sb3Settings`."""
    with start_run("sb3", options, progress, Sb3Settings) as run:
        folder, settings = run.resources.folder, run.resources.settings
        assert isinstance(settings, Sb3Settings)
        if not folder.has("trained"):
            trainer = Sb3Trainer(run.resources, settings, run.terms)
            stage = f"{settings.algorithm.upper()} on {settings.env.removeprefix('dialogym/')}"
            train_agents(run, stage, trainer, trainer.agents)
            trainer.model.save(folder.path / "model.zip")
            save_trained(folder, *trainer.agents)
        return final_report(run)


class Sb3Trainer:
    """Steps an algorithm one rollout at a time, with the figures that the cascade's own trainer gives."""

    def __init__(self, resources: Resources, settings: Sb3Settings, reward: RewardSpec) -> None:
        import stable_baselines3 as sb3  # after `sb3_policies`, which says what to install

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
        self._agent = "generator" if settings.env == "dialogym/Response-v0" else "masker"
        passes = {"batch_size": settings.minibatch, "n_epochs": settings.epochs, "clip_range": settings.clip_range}
        known: dict[str, Any] = {"ppo": (sb3.PPO, passes), "a2c": (sb3.A2C, {"use_rms_prop": False})}
        algorithm, arguments = known[settings.algorithm]
        self.model = from_pretrained(
            algorithm,
            env,
            n_steps=settings.rollout,
            learning_rate=getattr(settings, f"{self._agent}_rate"),
            ent_coef=getattr(settings, f"{self._agent}_anchor"),
            normalize_advantage=True,
            max_grad_norm=settings.clip_norm,
            seed=settings.seed,
            **arguments,
        )
        self.model.set_logger(sb3.common.logger.Logger(None, []))
        network = self.model.policy.network
        self.agents = (network, resources.lstm) if self._agent == "masker" else (resources.masker, network)
        """The learning agent and its frozen partner, in the cascade's order."""
        self.reward, self.episodes = env.task.batch.reward, 0
        self._finished: list[dict[str, Any]] = []

    def stateful(self) -> Stateful:
        """Nothing: a rollout ends in the middle of episodes, which no checkpoint could hold."""
        return Stateful({}, {}, {})

    def examples(self) -> list[dict[str, Any]]:
        return self._finished

    def step(self) -> dict[str, float]:
        """One rollout and its updates. There are no figures if no episode ended."""
        model, policy, agent = self.model, self.model.policy, self._agent
        actions = model.n_steps * model.n_envs
        self._finished = finished = list[dict[str, Any]]()
        model.learn(actions, self._collect, reset_num_timesteps=model.num_timesteps == 0)
        self.episodes += len(finished)
        if not finished:
            return {}
        skeletons = [word for info in finished for word in info["skeleton"].split()]
        gradients = [parameter.grad for parameter in policy.network.parameters() if parameter.grad is not None]
        whole_masks = len(model.action_space.shape or ()) > 0
        return {
            "reward": fmean(info["reward"] for info in finished),
            **{f"reward/{n}": fmean(info["reward_terms"][n] for info in finished) for n in finished[0]["reward_terms"]},
            f"{agent}/kl": float(policy.figures["kl"]) * actions / len(finished),
            f"{agent}/entropy": float(policy.figures["entropy"]) * (actions / len(skeletons) if whole_masks else 1),
            f"{agent}/gradient_norm": float(torch.nn.utils.get_total_norm(gradients)),
            "length": fmean(len(tokenize(info["response"])) for info in finished),
            "keep_share": 1 - skeletons.count("<blank>") / max(len(skeletons), 1),
        }

    def _collect(self, variables: dict[str, Any], _: Any) -> bool:
        steps = zip(variables["infos"], variables["rewards"], variables["dones"], strict=True)
        self._finished += [info | {"reward": float(reward)} for info, reward, done in steps if done]
        return True
