"""A scripted player, which needs no model."""

from collections.abc import Sequence

from dialogym.corpus.dialogues import Dialogue
from dialogym.envs.negotiation.messages import SELECTION, is_assent, listed, read_offer, talk_of, write_choice
from dialogym.envs.negotiation.tables import Share, rest_of, shares_of, worth
from dialogym.errors import DialogymError

_DEMANDS = (8, 7, 6, 5)
"""The least that it takes at each of its turns, in tenths of the table's worth. The last holds from then on."""


class Bargainer:
    """Asks for 8 points of 10, and gives way by one a turn, down to 5. It accepts any offer that gives it as much.

    Of the divisions that would do, it offers the one that leaves the other side most of what that has asked for.
    """

    def respond(self, dialogues: Sequence[Dialogue]) -> list[str]:
        if not all("talk" in getattr(dialogue, "extras", {}) for dialogue in dialogues):
            raise DialogymError("The bargainer plays only Negotiation-v0.")
        return [_answer(dialogue) for dialogue in dialogues]


def _answer(dialogue: Dialogue) -> str:
    counts, values, said = dialogue.extras["counts"], dialogue.extras["values"], talk_of(dialogue)
    spoken = sum(is_own for is_own, _ in said)
    least = _DEMANDS[min(spoken, len(_DEMANDS) - 1)] * worth(counts, values) / 10
    own: Share | None = None  # what its own last offer gave it
    offered: Share | None = None  # what the other side has offered it since
    asked = [0] * len(counts)
    for is_own, text in said:
        if (taken := read_offer(text, counts, rest_of(own, counts) if own and not is_own else None)) is None:
            continue
        if is_own:
            own, offered = taken, None
        else:
            offered, asked = rest_of(taken, counts), [a + b for a, b in zip(asked, taken, strict=True)]
    is_refused = offered is not None and offered != own and worth(offered, values) < least
    offered = None if is_refused else offered

    def appeal(share: Share) -> tuple[int, ...]:
        left = rest_of(share, counts)
        return worth(left, asked), sum(left), worth(share, values)

    proposal = max((share for share in shares_of(counts) if worth(share, values) >= least), key=appeal)
    if dialogue.extras["choosing"]:
        return write_choice(offered or own or proposal)
    if deal := offered or (own if not is_refused and said and is_assent(said[-1][1]) else None):
        return f"Deal. {_division(deal, counts)} {SELECTION}"
    remark = "That is too little for me. " if is_refused else "Here is my offer. " if not spoken else "How about this? "
    return remark + _division(proposal, counts)


def _division(share: Share, counts: Share) -> str:
    return f"I take {listed(share)}, and you take {listed(rest_of(share, counts))}."
