"""`dialogym/Chat-v0` and its batched twin."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.dialogues import Dialogue, as_dialogue
from dialogym.corpus.prompts import read_prompts
from dialogym.envs.single import DialogueEnv
from dialogym.envs.talks import Talks
from dialogym.envs.task import shared_resources
from dialogym.envs.text_task import TextTask
from dialogym.envs.vector import DialogueVectorEnv
from dialogym.errors import DialogymError
from dialogym.policies.naming import open_policy
from dialogym.rewards.mix import NO_TERMS, Mix, RewardSpec, try_reward
from dialogym.runs.resources import Resources


class _CorpusPrompts(Sequence[Dialogue]):
    """Each of a split's queries after its context, made when it is asked for."""

    def __init__(self, corpus: Corpus, split: str, system_prompt: str) -> None:
        self.corpus, self.pairs = corpus, corpus.split(split)
        self.system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        if not len(self.pairs):
            raise DialogymError(f"The corpus has no {split} pairs. Choose another split.")

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, number: Any) -> Any:
        pair = int(self.pairs[number])
        turns = as_dialogue([*self.corpus.context(pair), self.corpus.query(pair)])
        return Dialogue(self.system + turns, {"reference": self.corpus.response(pair)})


class ChatTask(TextTask):
    option = "prompt"

    def __init__(
        self,
        slots: int,
        prompts: Any = None,
        system_prompt: str = "",
        reward: RewardSpec | None = None,
        turn_reward: RewardSpec | None = None,
        turns: int = 1,
        partner: Any = None,
        run: str | Path | None = None,
        split: str = "train",
        device: str = "cpu",
        **unknown: Any,
    ) -> None:
        self.refuse(unknown)
        self.system_prompt = system_prompt
        starts: Sequence[Dialogue]
        resources: Resources | None
        if prompts is None:
            resources = shared_resources(run, device=str(device))
            starts = _CorpusPrompts(resources.corpus, split, system_prompt)
        else:
            starts = read_prompts(prompts, system_prompt)
            resources = shared_resources(run, device=str(device)) if run or str(device) != "cpu" else None
        partner = str(run) if partner is None and run and turns != 1 else partner
        if reward is None:
            reward = "match" if turn_reward is None else NO_TERMS
        talks = Talks(
            Mix(reward, resources),
            None if turn_reward is None else Mix(turn_reward, resources),
            None if partner is None else open_policy(partner, str(device)),
            turns,
            resources,
        )
        if prompts is not None:
            for mix in filter(None, (talks.reward, talks.turn_reward)):
                try_reward(mix, starts, own=False)
        super().__init__(slots, talks, starts)

    def prompt_of(self, value: Any) -> Dialogue:
        return read_prompts([value], self.system_prompt)[0]


class ChatEnv(DialogueEnv):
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

    task_type = ChatTask


class ChatVectorEnv(DialogueVectorEnv):
    task_type = ChatTask
