"""The settings of a `learn` run."""

import json
from typing import Any

from pydantic import BaseModel, Field, field_validator

from dialogym.agents.settings import LearnerGroup, LearnerSettings
from dialogym.envs import full_id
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


class ChatGroup(BaseModel):
    """The model and its episodes"""

    model: str = Field(default="", description="a Hugging Face causal model, by its name or folder")
    prompts: str = Field(default="", description="a text file with a prompt on each line, or a table of prompts")
    test_prompts: str = Field(default="", description="the held-out ones (default: a quarter of the prompts)")
    system_prompt: str = Field(default="", description="a system message for each prompt that has none")
    template: list[str] = Field(
        default=[], description="a keyword for the model's chat template, such as enable_thinking=true; may repeat"
    )
    env: str = Field(default=CHAT, description="Chat-v0, Negotiation-v0, or your own Scenario as file.py:Name")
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
        return full_id(name)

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
        return presets
