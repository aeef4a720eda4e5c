"""`dialogym/Chat-v0`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.dialogues import Dialogue, as_dialogue
from dialogym.envs.scenario import MadeOnDemand, Scenario
from dialogym.envs.task import shared_resources
from dialogym.errors import DialogymError


class Chat(Scenario):
    """Talk with a partner, a whole turn at a time.

    ## Description
    An episode starts from a prompt, which ends with a turn of the partner. The agent speaks up to `turns` times, and
    the partner answers each of its turns but the last.

    ## Action Space
    Any text: the agent's next turn.

    ## Observation Space
    Any text: the partner's last turn. `info["messages"]` has the whole dialogue so far.

    ## Rewards
    `turn_reward` after each of the agent's turns, and `reward` at the end. With neither, `reward` is `match`.

    ## Episode End
    It terminates with the agent's last turn, or when either side ends a turn with `<end>`. It is truncated when the
    partner fails or answers nothing, and is then unscored.

    ## Arguments
    `prompts`, `system_prompt`, `reward`, `turn_reward`, `turns`, `partner`, `run`, `split`, `device`, `render_mode`:
    see docs/environments/chat.md.
    """

    def __init__(self, run: str | Path | None = None, split: str = "train") -> None:
        self._run, self._split = run, split

    def reward_options(self) -> dict[str, Any]:
        return {"run": self._run} if self._run else {}

    def default_partner(self) -> Any:
        return self._run

    def prompts(self, source: Any, system_prompt: str) -> Sequence[Dialogue]:
        """By default, each query of the corpus's split after its context."""
        if source is not None:
            return super().prompts(source, system_prompt)
        corpus = shared_resources(self._run, device="cpu").corpus
        if not len(pairs := corpus.split(self._split)):
            raise DialogymError(f"The corpus has no {self._split} pairs. Choose another split.")
        return MadeOnDemand(len(pairs), partial(_prompt, corpus, pairs, system_prompt))


def _prompt(corpus: Corpus, pairs: Any, system_prompt: str, number: int) -> Dialogue:
    pair, system = int(pairs[number]), [{"role": "system", "content": system_prompt}] if system_prompt else []
    turns = as_dialogue([*corpus.context(pair), corpus.query(pair)])
    return Dialogue(system + turns, {"reference": corpus.response(pair)})
