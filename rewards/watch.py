"""Telling a reward that has stopped answering from one that applies to only some episodes."""

from collections.abc import Callable

from torch import Tensor

from dialogym.errors import DialogymError
from dialogym.rewards.episodes import Episodes

_ENOUGH = 8  # scored episodes in a batch that is kept for asking again


class Watch:
    """Both kinds give None, and one batch cannot tell them apart: all its prompts may be of another task.

    So after a batch that is mostly unscored, the reward is asked again about episodes that it has scored before.
    """

    def __init__(self) -> None:
        self._known: tuple[Episodes, Tensor] | None = None
        self._seen = self._scored = 0
        self._has_asked = False

    @property
    def has_scored(self) -> bool:
        return bool(self._scored)

    def see(self, episodes: Episodes, totals: Tensor, score_again: Callable[[Episodes], Tensor], name: str) -> None:
        """Raise if the reward called `name` no longer scores what it did."""
        scored = ~totals.isnan().cpu()
        count = int(scored.sum())
        # A reward that seldom applies is not asked twice in every step.
        usual = self._scored / self._seen if self._has_asked else 1.0
        if self._known and count < len(scored) * usual / 2:
            earlier, were_scored = self._known
            self._has_asked = True
            if score_again(earlier).isnan().cpu()[were_scored].double().mean() >= 0.5:
                raise DialogymError(
                    f"The reward {name} gave None for {len(scored) - count} of {len(scored)} episodes, and now does so "
                    "for ones that it scored earlier. If it asks a judge or a server, see why that gives no answer."
                )
        self._seen, self._scored = self._seen + len(scored), self._scored + count
        if count >= min(_ENOUGH, int(self._known[1].sum()) if self._known else 1):
            self._known = episodes, scored
