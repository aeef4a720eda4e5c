"""Environments, agents, critics and rewards for training dialogue models by reinforcement learning.

Importing the package registers its Gymnasium ids, and does not import torch.
"""

from importlib import import_module
from typing import Any

from dialogym import interrupts, policies
from dialogym.errors import DialogymError

interrupts.install()

import gymnasium  # noqa: E402 (the first slow import)

__version__ = "0.1.0"

_LAZY = {
    "learn": "dialogym.jobs.learn",
    "load": "dialogym.jobs.load",
    "train": "dialogym.jobs.cascade",
    "Episodes": "dialogym.rewards.episodes",
    "Policy": "dialogym.policies.policy",
    "compare": "dialogym.jobs.compare",
    "rank": "dialogym.jobs.rank",
    "evaluate": "dialogym.jobs.evaluate",
    "System": "dialogym.systems.system",
    "Algorithm": "dialogym.agents.algorithms",
    "Rollouts": "dialogym.agents.algorithms",
    "Scenario": "dialogym.envs.scenario",
    "tool": "dialogym.envs.tools",
    "open_agent": "dialogym.envs.rollout",
    "register": "dialogym.envs.text",
    "two_player_env": "dialogym.envs.two_players",
    "Transcript": "dialogym.corpus.transcripts",
}
__all__ = ["DialogymError", *_LAZY]
_ENVIRONMENTS = {
    "SkeletonMask-v0": ("one_agent:SkeletonMaskEnv", "one_agent:SkeletonMaskVectorEnv"),
    "SkeletonMaskOneShot-v0": (
        "skeleton_mask_one_shot:SkeletonMaskOneShotEnv",
        "skeleton_mask_one_shot:SkeletonMaskOneShotVectorEnv",
    ),
    "Response-v0": ("one_agent:ResponseEnv", "one_agent:ResponseVectorEnv"),
}
_SCENARIOS = {
    "Chat-v0": "chat:Chat",
    "Negotiation-v0": "negotiation.game:Negotiation",
    "Booking-v0": "booking:Booking",
    "Guess-v0": "guess:Guess",
    "Recall-v0": "recall:Recall",
}

for _name, (_single, _batched) in _ENVIRONMENTS.items():
    gymnasium.register(f"dialogym/{_name}", f"dialogym.envs.{_single}", vector_entry_point=f"dialogym.envs.{_batched}")
for _name, _scenario in _SCENARIOS.items():
    gymnasium.register(
        f"dialogym/{_name}",
        "dialogym.envs.text:TextEnv",
        vector_entry_point="dialogym.envs.text:TextVectorEnv",
        kwargs={"scenario": f"dialogym.envs.{_scenario}"},
    )
policies.RUN_OPENERS.append(lambda run, device: __getattr__("load")(run, device=device))


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'dialogym' has no attribute {name!r}")
