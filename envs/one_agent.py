"""The token environments in which one agent of the cascade acts, a token at a time."""

from gymnasium import spaces
from torch import Tensor

from dialogym.envs.cascade_batch import play_generator, play_masker
from dialogym.envs.single import DialogueEnv
from dialogym.envs.task import Task
from dialogym.envs.vector import DialogueVectorEnv


class SkeletonMaskTask(Task):
    fields: tuple[str, ...] = ("query", "retrieved_query", "retrieved_response", "skeleton")
    position: str | None = "decided"
    needs_words = True

    def make_action_space(self) -> spaces.Space:
        return spaces.Discrete(2)

    def act(self, actions: Tensor) -> None:
        self.batch.mask_word(actions.bool())
        self._respond()

    def _respond(self) -> None:
        ready = self.batch.responding.nonzero().squeeze(1)
        if len(ready):
            play_generator(
                self.batch, self.resources.generator, self._noise, self.resources.settings.temperature, ready
            )


class SkeletonMaskEnv(DialogueEnv):
    """Make a skeleton of a retrieved response, word by word, for a frozen responder to complete.

    ## Description
    The first agent of Skeleton-to-Response (Cai et al., 2019). It sees a query, a similar query from the
    training corpus and the response to that, and blanks the words that do not fit.

    ## Action Space
    `Discrete(2)`: 1 keeps the word at `position`, and 0 blanks it.

    ## Observation Space
    A `Dict` of `int64` boxes. `query`, `retrieved_query`, `retrieved_response` and `skeleton` (as decided so
    far) are token ids, padded with 0. `position` is the number of words decided.

    ## Rewards
    0 until the last word. Then the frozen generator writes a response, and `reward` scores it.

    ## Episode End
    It terminates after the last word of the retrieved response, and is never truncated.

    ## Arguments
    `reward`, `run`, `split`, `retrieval`, `partner`, `device`, `render_mode`: see docs/environments.md.
    """

    task_type = SkeletonMaskTask


class SkeletonMaskVectorEnv(DialogueVectorEnv):
    task_type = SkeletonMaskTask


class ResponseTask(Task):
    fields = ("query", "skeleton", "response")
    in_subwords = fields
    position = "written"

    def make_action_space(self) -> spaces.Space:
        return spaces.Discrete(len(self.tokenizer))

    def open(self, slots: Tensor) -> None:
        play_masker(self.batch, self.resources.masker, self._noise, slots)

    def act(self, actions: Tensor) -> None:
        self._respond_with(actions)


class ResponseEnv(DialogueEnv):
    """Write a response token by token, from a query and a frozen masker's skeleton.

    ## Description
    The second agent of Skeleton-to-Response (Cai et al., 2019). The skeleton is a hint, which it may ignore.

    ## Action Space
    `Discrete(vocabulary)`: the next token. 3 ends the response. 0, 1 and 2 (padding, `<unk>` and `<blank>`)
    each write `<unk>`. With a language model as the run's `generator`, the ids here and in the observation are its
    tokenizer's, whose end token ends the response and pads.

    ## Observation Space
    A `Dict` of `int64` boxes. `query`, `skeleton` and `response` (as written so far) are token ids, padded
    with 0. `position` is the number of tokens written.

    ## Rewards
    0 until the response ends. Then `reward` scores it.

    ## Episode End
    It terminates at the end token or at `max_length` tokens. The cap is a rule of the task, so it is no truncation.

    ## Arguments
    `reward`, `run`, `split`, `retrieval`, `partner`, `generator`, `device`, `render_mode`: see docs/environments.md.
    """

    task_type = ResponseTask


class ResponseVectorEnv(DialogueVectorEnv):
    task_type = ResponseTask
