"""Environments, agents, critics and rewards for training dialogue models by reinforcement learning.

Importing the package registers its Gymnasium ids, and does not import torch.
"""

from importlib import import_module
from typing import Any

from dialogym import interrupts
from dialogym.errors import DialogymError

interrupts.install()

import gymnasium  # noqa: E402 (the first slow import)

__version__ = "0.1.0"
__all__ = [
    "DialogymError",
    "Episodes",
    "Policy",
    "System",
    "Transcript",
    "compare",
    "evaluate",
    "learn",
    "load",
    "train",
]

_LAZY = {
    "learn": "dialogym.jobs.learn",
    "load": "dialogym.jobs.load",
    "train": "dialogym.jobs.cascade",
    "Episodes": "dialogym.rewards.episodes",
    "Policy": "dialogym.policies.policy",
    "compare": "dialogym.jobs.compare.run",
    "evaluate": "dialogym.jobs.evaluate",
    "System": "dialogym.systems.system",
    "Transcript": "dialogym.corpus.transcripts",
}
_ENVIRONMENTS = {
    "SkeletonMask-v0": ("skeleton_mask:SkeletonMaskEnv", "skeleton_mask:SkeletonMaskVectorEnv"),
    "SkeletonMaskOneShot-v0": (
        "skeleton_mask_one_shot:SkeletonMaskOneShotEnv",
        "skeleton_mask_one_shot:SkeletonMaskOneShotVectorEnv",
    ),
    "Response-v0": ("response:ResponseEnv", "response:ResponseVectorEnv"),
    "Chat-v0": ("chat:ChatEnv", "chat:ChatVectorEnv"),
    "Negotiation-v0": ("negotiation.env:NegotiationEnv", "negotiation.env:NegotiationVectorEnv"),
}

for _name, (_single, _batched) in _ENVIRONMENTS.items():
    gymnasium.register(f"dialogym/{_name}", f"dialogym.envs.{_single}", vector_entry_point=f"dialogym.envs.{_batched}")


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'dialogym' has no attribute {name!r}")
