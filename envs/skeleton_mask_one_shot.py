"""`dialogym/SkeletonMaskOneShot-v0` and its batched twin."""

from gymnasium import spaces
from torch import Tensor

from dialogym.envs.one_agent import SkeletonMaskTask
from dialogym.envs.single import DialogueEnv
from dialogym.envs.vector import DialogueVectorEnv


class SkeletonMaskOneShotTask(SkeletonMaskTask):
    fields = ("query", "retrieved_query", "retrieved_response")
    position = None

    def make_action_space(self) -> spaces.Space:
        return spaces.MultiBinary(self.batch.max_length)

    def act(self, actions: Tensor) -> None:
        self.batch.mask(actions.bool())
        self._respond()


class SkeletonMaskOneShotEnv(DialogueEnv):
    """Make a whole skeleton in one step, for a frozen responder to complete.

    ## Description
    `SkeletonMask-v0` as a contextual bandit. The paper's masker decides each word apart from the others,
    so it loses nothing here, and an episode costs one call of the policy.

    ## Action Space
    `MultiBinary(max_length)`: 1 keeps the word at that place. Places past the last word are ignored.

    ## Observation Space
    A `Dict` of `int64` boxes: `query`, `retrieved_query` and `retrieved_response`, as token ids padded with 0.

    ## Rewards
    The frozen generator writes a response, and `reward` scores it.

    ## Episode End
    It terminates after one step.

    ## Arguments
    `reward`, `run`, `split`, `retrieval`, `partner`, `device`, `render_mode`: see docs/environments.md.
    """

    task_type = SkeletonMaskOneShotTask


class SkeletonMaskOneShotVectorEnv(DialogueVectorEnv):
    task_type = SkeletonMaskOneShotTask
