"""What a policy that can be trained offers: the ids that it sampled, and their probabilities with gradients."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor, nn

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Turn


class Trainable(nn.Module):
    """Its parameters that require gradients are trained. It must not use dropout."""

    temperature: float
    """Of sampling and scoring alike. At 0, it takes its likeliest action."""
    width: int
    """Of the features that `rescore` gives."""
    checkpointing = False
    """Whether `rescore` should save memory by working activations out again in the backward pass."""

    def sample(self, dialogues: Sequence[Dialogue], seeds: Sequence[int]) -> list[Turn]:
        """The next turn of each dialogue, which takes all its chance from its own seed."""
        raise NotImplementedError

    def rescore(self, turns: Sequence[Turn], reference: bool = False) -> tuple[Tensor, Tensor]:
        """The log-probabilities [N] of all the turns' ids in order, and the features [N, width] before each.

        With `reference`, they are those of the policy before any training.
        """
        raise NotImplementedError

    def is_reference(self) -> bool:
        """Whether it is known to be as it was before any training."""
        return False

    def fits(self, dialogue: Dialogue) -> bool:
        """Whether its context has room for the dialogue and a reply."""
        return True

    @contextmanager
    def playing(self, turns: int) -> Iterator[None]:
        """Surrounds one batch of episodes. Its weights do not change meanwhile, so it may keep what it has read."""
        yield

    def remembering(self) -> AbstractContextManager[None]:
        """Surrounds the playing of episodes and their first rescoring, which may reuse what sampling worked out."""
        return nullcontext()
