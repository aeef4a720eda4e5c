"""The way from a token environment to the pretrained network of the agent that acts in it."""

import copy
from typing import Any, TypeVar

from torch import nn

from dialogym.envs.task import Task
from dialogym.errors import DialogymError
from dialogym.models.cascade import Generator, Masker
from dialogym.models.network import Network

N = TypeVar("N", bound=Network)


def pretrained_agent(env: Any) -> Masker | Generator:
    """A copy of the agent that acts in `env`, as an `nn.Module` to train, with its dropout off.

    `env` is a single environment or its batched twin, wrapped or not, or a Stable-Baselines3 `VecEnv`. The agent is
    the generator of `Response-v0`, or the masker of the two masking environments, from the environment's `run`.
    """
    task = task_of(env)
    if task.subwords:
        raise DialogymError(
            f"The generator of this environment is {task.resources.settings.generator}, a language model, which reads "
            'a prompt and not the observation\'s ids. Make the environment with generator="lstm", or train the '
            "language model by `dialogym cascade --generator` or `dialogym learn`."
        )
    if "response" in task.fields:
        return trainable_copy(task.resources.lstm).as_printed()  # an observation has no earlier turns
    return trainable_copy(task.resources.masker)


def task_of(env: Any) -> Task:
    try:
        task = env.get_attr("task", 0)[0] if hasattr(env, "get_attr") else env.unwrapped.task
    except AttributeError:
        task = None
    if not isinstance(task, Task):
        raise DialogymError(
            f"{env} has no pretrained agent. Give Response-v0, SkeletonMask-v0 or SkeletonMaskOneShot-v0, as made by "
            "gymnasium.make, by gymnasium.make_vec with no vectorization_mode, or by DialogueVecEnv."
        )
    return task


def trainable_copy(network: N) -> N:
    """Without dropout, so that sampling and scoring see one policy."""
    clone = copy.deepcopy(network).unfreeze().eval()
    for module in clone.modules():
        if isinstance(module, nn.RNNBase):
            # cuDNN differentiates a recurrent layer only in training mode.
            module.dropout = 0.0
            module.train().flatten_parameters()
    return clone
