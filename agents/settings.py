"""The settings that `learn` and `sb3` add to the shared ones, and those commands' own defaults."""

import json
from typing import Any, ClassVar

from pydantic import BaseModel, field_validator

from dialogym.envs import full_id
from dialogym.settings import (
    PLAIN_LEARNING,
    HeldOutSettings,
    LoraSettings,
    RewardSettings,
    Settings,
    StepSettings,
    TrainingSettings,
    setting,
)

CHAT, NEGOTIATION = "dialogym/Chat-v0", "dialogym/Negotiation-v0"
TOKEN_BUDGET = 24_000
LEAST_CAP, HIGHEST_CAPS = 32, {"cpu": 128, "cuda": 512}
"""Of a cap on a reply's tokens that is chosen from the starting model's replies."""
_LEARN_SIZES: dict[str, dict[str, Any]] = {
    "smoke": {
        "steps": 2, "batch": 2, "samples": 4, "max_new_tokens": 16, "test_queries": 32, "test_episodes": 32,
        "checkpoint_seconds": 5.0, "imitation_steps": 4,
    },
    "small": {},
    "paper": {
        "steps": 1000, "batch": 32, "micro_batch": 64, "rate": 1e-4, "test_episodes": 2000,
        "micro_tokens": 16384, "check_every": 100, "check_queries": 256, "checkpoint_seconds": 600.0,
        "imitation_steps": 4000, "imitation_rate": 3e-4,
    },
}  # fmt: skip

SB3_ALGORITHMS = ("ppo", "a2c")
ENVIRONMENTS = ("dialogym/Response-v0", "dialogym/SkeletonMask-v0", "dialogym/SkeletonMaskOneShot-v0")
SHARED_FIELDS = (
    "algorithm", "steps", "epochs", "clip_range", "clip_norm", "masker_rate", "generator_rate", "masker_anchor",
    "generator_anchor",
)  # fmt: skip
"""The fields of `ReinforceSettings` that apply here too. A step is one rollout and its updates."""

_SB3_DEFAULTS = {"check_every": 5, "masker_rate": 2e-3, "guard": False, "patience": 0}
_SB3_PRESETS: dict[str, dict[str, Any]] = {
    "dialogym/Response-v0": {"steps": 30, "slots": 64, "rollout": 48, "minibatch": 768, "generator_rate": 3e-4},
    "dialogym/SkeletonMask-v0": {"steps": 10, "slots": 512, "rollout": 36, "minibatch": 4608},
    "dialogym/SkeletonMaskOneShot-v0": {"steps": 20, "slots": 512, "rollout": 2, "minibatch": 256},
}


class LearnerGroup(StepSettings):
    """Reinforcement learning"""

    rate: float = setting(6e-4, "learning rate; a thirtieth of this default without LoRA", gt=0)
    anchor: float = setting(0.05, "weight of the KL from the model before training", ge=0)
    momentum: float = setting(0.6, "Adam's first beta; with more, a short run overshoots", ge=0, lt=1)
    pay_cut: bool = setting(False, "pay a reply that the cap cut off as if it were whole")
    token_budget: int = setting(
        0, f"stop after sampling so many tokens (default: {TOKEN_BUDGET:,} on a CPU, unless --steps is given)", ge=0
    )
    replays: int = setting(1, "more updates in a step on a rare reward's successes; 0 also ends their search", ge=0)
    micro_batch: int = setting(8, "episodes in one backward pass; fewer take less memory", ge=1)
    micro_tokens: int = setting(4096, "most tokens in one backward pass; halved when memory runs out", ge=1)
    checkpointing: bool = setting(False, "compute activations again in the backward pass: less memory, more time")
    value_rate: float = setting(0.05, "learning rate of PPO's value head", gt=0)
    gae_lambda: float = setting(1.0, "lambda of PPO's advantages", ge=0, le=1)


class ChatGroup(HeldOutSettings, LoraSettings):
    """The model and its episodes"""

    model: str = setting("", "a Hugging Face causal model, by its name or folder")
    prompts: str = setting("", "a text file with a prompt on each line, or a table of prompts")
    test_prompts: str = setting("", "the held-out ones (default: a quarter of the prompts)")
    system_prompt: str = setting("", "a system message for each prompt that has none")
    template: list[str] = setting(
        [], "a keyword for the model's chat template, such as enable_thinking=true; may repeat"
    )
    env: str = setting(CHAT, "Chat-v0, a task such as Booking-v0, or your own Scenario as file.py:Name")
    data: str = setting("", "in place of a model: people's negotiations, for a small one to imitate")
    imitate: str = setting("", "first imitate a file of conversations, the prompts' reference column, or a policy")
    imitation_steps: int = setting(100, "most batches of that imitation; 4,000 with --data", ge=1, le=10**8)
    imitation_rate: float = setting(1e-3, "its peak learning rate; a thirtieth without LoRA, 0.012 with --data", gt=0)
    turns: int = setting(1, "most turns of the agent in an episode", ge=1, le=100)
    partner: str = setting("", "the policy that answers them (default: the starter cascade)")
    turn_reward: list[str] = setting([], "a reward paid after each of those turns; may repeat")
    max_new_tokens: int = setting(
        0, "most tokens in a reply; 0 goes by the starting model's replies, up to 128 on a CPU", ge=0, le=32768
    )
    test_episodes: int = setting(100, "fewer held-out prompts are sampled up to 8 times, to give this many", ge=1)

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


class LearnSettings(ChatGroup, LearnerGroup, RewardSettings, TrainingSettings):
    own_defaults: ClassVar = {
        "algorithm": "grpo", "steps": 40, "batch": 4, "samples": 8, "temperature": 0.8, "lora_rank": 16,
        "test_queries": 1000, "check_every": 4, "check_queries": 20,
    }  # fmt: skip

    @property
    def trains_transformer(self) -> bool:
        return not self.data

    @classmethod
    def _presets(cls, chosen: Any) -> dict[str, Any]:
        rates = {name: cls.model_fields[name].default for name in ("rate", "imitation_rate")}
        presets: dict[str, Any] = rates | _LEARN_SIZES[chosen.size]
        presets["reward"] = [] if chosen.turn_reward else ["match"]
        presets |= {} if chosen.lora_rank else {name: presets[name] / 30 for name in rates}
        return presets | ({"imitation_steps": 4000, "imitation_rate": 0.012} | PLAIN_LEARNING if chosen.data else {})


class Sb3Group(BaseModel):
    """Stable-Baselines3"""

    env: str = setting(ENVIRONMENTS[0], "Response-v0, SkeletonMask-v0 or SkeletonMaskOneShot-v0")
    slots: int = setting(64, "episodes played side by side", ge=1, le=16384)
    rollout: int = setting(48, "actions of each slot between updates", ge=2, le=16384)
    minibatch: int = setting(768, "actions in one of PPO's updates", ge=2)

    @field_validator("env")
    @classmethod
    def _full_id(cls, name: str) -> str:
        if (full := full_id(name)) not in ENVIRONMENTS:
            raise ValueError(f"the environments are {', '.join(ENVIRONMENTS)}")
        return full


class Sb3Settings(Sb3Group, Settings):
    own_defaults: ClassVar = {"algorithm": "ppo"}

    @field_validator("algorithm")
    @classmethod
    def _theirs(cls, name: str) -> str:
        if name not in SB3_ALGORITHMS:
            raise ValueError(f"the algorithms of sb3 are {' and '.join(SB3_ALGORITHMS)}. For others, see cascade")
        return name

    @field_validator("precision", "normalize", "refresh_every", "generator", "continue_from")
    @classmethod
    def _only_in_our_trainer(cls, value: Any) -> Any:
        if value not in ("auto", "fp32", 0, "lstm", ""):
            raise ValueError("only the cascade command's own trainer has this")
        return value

    @classmethod
    def _presets(cls, chosen: Any) -> dict[str, Any]:
        presets = super()._presets(chosen) | _SB3_DEFAULTS | _SB3_PRESETS[chosen.env]
        if chosen.size == "smoke":
            presets |= {"steps": 4, "slots": 16, "rollout": 24, "minibatch": 192, "check_every": 2}
        return presets
