"""Whether a rare term was learned where it applies, and only there. Its mean over all queries shows neither."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dialogym.agents.assessor import scored
from dialogym.agents.lessons import CUES, TAUGHT
from dialogym.agents.survey import usual_of
from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Transcript, rewards_of
from dialogym.errors import DialogymError
from dialogym.files import read_json
from dialogym.models.state import undone
from dialogym.rewards.mix import Mix
from dialogym.runs.folder import RunFolder

_FEW, _USUAL = 10, 9  # queries; and the replies of which the usual one is the median


def uptake(folder: RunFolder, mix: Mix, before: Sequence[Transcript], after: Sequence[Transcript]) -> dict[str, Any]:
    """The report's entry, from the decoded transcripts, if the run's survey found replies that a term pays for."""
    cues, found = read_json(folder.part(TAUGHT) / CUES) if folder.has(TAUGHT) else {}, {}
    for term in (term for term in mix.terms if term.name in cues):
        with suppress(DialogymError), undone([term.reward]):  # it may need a model's own ids, which no text has
            counts = count_uptake(Mix([term], mix.models), cues[term.name], before, after)
            found[term.name] = counts | {"sentence": _sentence(term.name, len(after), **counts)}
    return {"rare": found} if found else {}


def count_uptake(
    alone: Mix, cues: Sequence[str], before: Sequence[Transcript], after: Sequence[Transcript]
) -> dict[str, Any]:
    """It applies where one of its `cues` beats the usual reply. The other replies are tried under such a query."""

    def paid(asked: Sequence[Transcript], texts: Sequence[str]) -> np.ndarray:
        prompts = (Dialogue(each.prompt, each.messages.extras) for each in asked)
        return rewards_of(scored([*map(Transcript.of_reply, prompts, texts)], alone))

    early, late = ([each.replies[0] for each in side] for side in (before, after))
    usual = usual_of(np.column_stack([paid(after, early[shift:] + early[:shift]) for shift in range(1, _USUAL + 1)]))
    kinds = np.array([paid(after, [cue] * len(after)) > usual for cue in cues])
    applies, firsts = kinds.any(0), kinds.argmax(1)[kinds.any(1)]

    def elsewhere(texts: Sequence[str]) -> int:
        would = [paid([after[first]] * len(texts), texts) > usual[first] for first in firsts]
        return int((np.any(would, 0) & ~applies).sum())

    return {
        "queries": int(applies.sum()),
        "paid": [int((applies & (paid(after, texts) > usual)).sum()) for texts in (early, late)],
        "elsewhere": [elsewhere(early), elsewhere(late)],
        "commonest": [*next(iter(Counter(np.array(late)[applies].tolist()).most_common(1)), ("", 0))],
    }


def _sentence(name: str, total: int, queries: int, paid: list[int], elsewhere: list[int], commonest: Any) -> str:
    sentence = f"{name} was found to apply to {queries:,} of the {total:,} queries."
    if queries:
        sentence += f" It pays {paid[1]:,} of their decoded replies, and paid {paid[0]:,} before."
        sentence += f" Such replies to the other queries went from {elsewhere[0]:,} to {elsewhere[1]:,}."
    if commonest[1] > 1:
        sentence += f" Where it applies, {commonest[1]:,} replies are {commonest[0]!r}."
    return sentence + " That is few to judge by; use more test queries." * (queries < _FEW)
