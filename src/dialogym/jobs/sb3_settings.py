"""The settings that a Stable-Baselines3 run adds."""

from typing import Any, ClassVar

from pydantic import BaseModel, Field, field_validator

from dialogym.settings import Settings

SB3_ALGORITHMS = ("ppo", "a2c")
ENVIRONMENTS = ("dialogym/Response-v0", "dialogym/SkeletonMask-v0", "dialogym/SkeletonMaskOneShot-v0")
SHARED_FIELDS = (
    "algorithm", "steps", "epochs", "clip_range", "clip_norm", "masker_rate", "generator_rate", "masker_anchor",
    "generator_anchor",
)  # fmt: skip
"""The fields of `ReinforceSettings` that apply here too. A step is one rollout and its updates."""

_PRESETS: dict[str, dict[str, Any]] = {
    "dialogym/Response-v0": {"steps": 30, "slots": 64, "rollout": 48, "minibatch": 768, "generator_rate": 3e-4},
    "dialogym/SkeletonMask-v0": {"steps": 10, "slots": 512, "rollout": 36, "minibatch": 4608},
    "dialogym/SkeletonMaskOneShot-v0": {"steps": 20, "slots": 512, "rollout": 2, "minibatch": 256},
}


class Sb3Group(BaseModel):
    """Stable-Baselines3"""

    env: str = Field(default=ENVIRONMENTS[0], description="Response-v0, SkeletonMask-v0 or SkeletonMaskOneShot-v0")
    slots: int = Field(default=64, description="episodes played side by side", ge=1, le=16384)
    rollout: int = Field(default=48, description="actions of each slot between updates", ge=2, le=16384)
    minibatch: int = Field(default=768, description="actions in one of PPO's updates", ge=2)

    @field_validator("env")
    @classmethod
    def _full_id(cls, name: str) -> str:
        full = f"dialogym/{name.removeprefix('dialogym/').removesuffix('-v0')}-v0"
        if full not in ENVIRONMENTS:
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
        presets = super()._presets(chosen) | _PRESETS[chosen.env] | {"check_every": 5}
        if chosen.size == "smoke":
            presets |= {"steps": 4, "slots": 16, "rollout": 24, "minibatch": 192, "check_every": 2}
        return presets
