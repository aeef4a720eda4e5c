"""The settings of a `learn` run."""

import json
from typing import Any

from pydantic import BaseModel, Field, field_validator

from dialogym.agents.settings import LearnerGroup, LearnerSettings
from dialogym.settings import RewardSettings

CHAT, NEGOTIATION = "dialogym/Chat-v0", "dialogym/Negotiation-v0"

_SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "steps": 2, "batch": 2, "samples": 4, "max_new_tokens": 16, "test_queries": 32, "test_episodes": 32,
        "checkpoint_seconds": 5.0,
    },
    "small": {},
    "paper": {
        "steps": 1000, "batch": 32, "micro_batch": 64, "max_new_tokens": 128, "rate": 1e-4, "test_episodes": 2000,
        "check_every": 100, "check_queries": 256, "checkpoint_seconds": 600.0,
    },
}  # fmt: skip
# A game is many turns after a long statement of the rules, so a chat model plays shorter ones, and fewer.
_GAME_SIZES: dict[str, dict[str, Any]] = {
    "smoke": {"turns": 2, "test_queries": 4, "test_episodes": 4},
    "small": {"turns": 4, "steps": 30, "test_queries": 64, "test_episodes": 64},
    "paper": {"turns": 10},
}
_NEGOTIATOR: dict[str, Any] = {
    "turns": 10, "temperature": 0.5, "max_new_tokens": 32, "algorithm": "rloo", "batch": 16, "samples": 8,
    "micro_batch": 32, "rate": 1e-3, "anchor": 0.1, "test_queries": 1000, "check_every": 25, "check_queries": 128,
}  # fmt: skip
_NEGOTIATOR_SIZES: dict[str, dict[str, Any]] = {
    "smoke": {"imitation_steps": 150, "steps": 5, "batch": 8, "test_queries": 64},
    "small": {"steps": 60},
    # The drift from people's language grows with the steps, so a long run is held more firmly.
    "paper": {"imitation_steps": 8000, "steps": 500, "batch": 64, "rate": 5e-4, "anchor": 0.2},
}


class ChatGroup(BaseModel):
    """The model and its episodes"""

    model: str = Field(default="", description="a Hugging Face causal model, by its name or folder")
    prompts: str = Field(default="", description="a text file with a prompt on each line, or a table of prompts")
    test_prompts: str = Field(default="", description="the held-out ones (default: a quarter of the prompts)")
    system_prompt: str = Field(default="", description="a system message for each prompt that has none")
    template: list[str] = Field(
        default=[], description="a keyword for the model's chat template, such as enable_thinking=true; may repeat"
    )
    env: str = Field(default=CHAT, description="Chat-v0 or Negotiation-v0")
    data: str = Field(default="", description="in place of a model: people's negotiations, for a small one to imitate")
    imitation_steps: int = Field(default=4000, description="batches of those that it learns from", ge=1, le=10**8)
    turns: int = Field(default=1, description="most turns of the agent in an episode", ge=1, le=100)
    partner: str = Field(default="", description="the policy that answers them (default: the starter cascade)")
    turn_reward: list[str] = Field(default=[], description="a reward paid after each of those turns; may repeat")
    max_new_tokens: int = Field(default=32, description="most tokens in a reply", ge=1, le=32768)
    temperature: float = Field(default=0.8, description="of the policy, in sampling and scoring alike", gt=0)
    lora_rank: int = Field(default=16, description="of the LoRA weights to train; 0 trains all weights", ge=0, le=1024)
    judge: str = Field(default="", description="a critic for a second opinion in the report: strong, or a folder")
    test_queries: int = Field(default=1000, description="most held-out prompts behind the report", ge=1)
    test_episodes: int = Field(
        default=200, description="fewer held-out prompts are sampled up to 8 times, to give this many", ge=1
    )
    check_every: int = Field(default=20, description="steps between live checks on held-out prompts", ge=1)
    check_queries: int = Field(default=32, description="prompts behind a live check", ge=1)

    @field_validator("env")
    @classmethod
    def _full_id(cls, name: str) -> str:
        full = f"dialogym/{name.removeprefix('dialogym/').removesuffix('-v0')}-v0"
        if full not in (CHAT, NEGOTIATION):
            raise ValueError(f"learn trains on {CHAT} and {NEGOTIATION}. For the others, see the cascade command")
        return full

    @field_validator("template")
    @classmethod
    def _named_values(cls, pairs: list[str]) -> list[str]:
        for name, has_value, _ in (pair.partition("=") for pair in pairs):
            if not (has_value and name.isidentifier()) or name in ("messages", "add_generation_prompt"):
                raise ValueError("write one of the template's own keywords and its value, as in enable_thinking=true")
        return pairs

    @property
    def template_keywords(self) -> dict[str, Any]:
        return {name: _value(text) for name, _, text in (pair.partition("=") for pair in self.template)}


def _value(text: str) -> Any:
    """As JSON reads it, or else the text itself. A template would take the text "False" for true."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


class LearnSettings(ChatGroup, LearnerSettings, RewardSettings):
    @classmethod
    def _presets(cls, chosen: Any) -> dict[str, Any]:
        presets: dict[str, Any] = {"rate": LearnerGroup().rate} | _SIZES[chosen.size]
        presets["reward"] = [] if chosen.turn_reward else ["match"]
        presets |= {} if chosen.lora_rank else {"rate": presets["rate"] / 30}
        if chosen.env == NEGOTIATION:
            presets |= _NEGOTIATOR | _NEGOTIATOR_SIZES[chosen.size] if chosen.data else _GAME_SIZES[chosen.size]
            presets["reward"] = ["dialogym.envs.negotiation.game:points"]
        return presets

    @property
    def setup(self) -> str:
        """The class that opens the policy, the prompts and the rules."""
        if self.data:
            return "dialogym.jobs.learn_negotiation:NegotiatorSetup"
        is_game = self.env == NEGOTIATION
        return "dialogym.jobs.learn_negotiation:ChatGameSetup" if is_game else "dialogym.jobs.learn_setup:ChatSetup"
