import random
from dataclasses import replace

import numpy as np
import pytest

from dialogym import Transcript
from dialogym.benchmarks.cascade_runs import stored_runs
from dialogym.corpus.dialogues import Dialogue, as_dialogue
from dialogym.verdict.verdict import judge


class Replies:
    """People's replies from the built-in corpus, and ways to make transcripts and reports of such texts."""

    def __init__(self):
        prompts = [each.prompt for each in next(stored_runs("design"))[1][0]]
        pairs = {prompt[-1]["content"]: prompt.extras["reference"] for prompt in prompts}
        self.queries, self.texts = [*pairs], [text.rstrip(" .") + "." * text[-1].isalnum() for text in pairs.values()]
        self.texts = [text if text[-1:] in ".?!" else f"{text}." for text in self.texts]
        self.others = random.Random(0).sample(self.texts, len(self.texts))

    def side(self, texts, rewards=0.0, queries=None):
        """A text may be a list of turns, the agent's first. A turn may be a whole message."""
        found = []
        for query, said, reward in zip(queries or self.queries, texts, np.zeros(len(texts)) + rewards, strict=False):
            turns, prompt = [said] if isinstance(said, str) else said, as_dialogue(query)
            roles = ("assistant", "user") * len(turns)
            later = (
                t if isinstance(t, dict) else {"role": r, "content": t} for r, t in zip(roles, turns, strict=False)
            )
            found.append(Transcript(prompt, Dialogue([*prompt, *later]), float(reward)))
        return found

    def report(self, before, after, gain=1.0, queries=None, **options):
        return judge(self.side(before, 0, queries), self.side(after, gain, queries), **options)

    def paid(self, before, after, worth, method="edit", gain=0.0, **options):
        """The report under a reward that pays `worth(text)`, and `gain` more to any later episode."""

        def rescore(transcripts):
            return [replace(each, reward=each.figures["_base"] + worth(each.replies[0])) for each in transcripts]

        sides = (
            rescore([replace(each, figures={"_base": base}) for each in self.side(texts)])
            for texts, base in ((before, 0), (after, gain))
        )
        return judge(*sides, rescore=rescore if method == "edit" else None, **options)


@pytest.fixture(scope="session")
def people():
    return Replies()
