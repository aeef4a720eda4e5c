"""The settings of the commands that put agents to a text environment: `rank` and `serve`."""

from typing import Any, Literal

from pydantic import BaseModel

from dialogym.settings import CommonSettings, setting


class EnvironmentGroup(BaseModel):
    """The environment"""

    env: str = setting("", "a text environment's id, such as Booking-v0, or your own Scenario as file.py:Name")
    user: Literal["auto", "train", "test"] = setting("auto", "which of a task's two users; rank takes the test user")
    partner: str = setting("", "a policy that takes the user's part (default: the environment's own)")
    turns: int = setting(0, "most turns of the agent in an episode; 0 is the environment's own", ge=0, le=1000)
    prompts: str = setting("", "a file of prompts, for an environment that draws none of its own")
    system_prompt: str = setting("", "the agent's system message (default: the environment's own)")
    reward: list[str] = setting([], "NAME[=WEIGHT], paid at the end; may repeat (default: the environment's own)")
    turn_reward: list[str] = setting([], "a reward paid after each of the agent's turns; may repeat")

    def environment_arguments(self) -> dict[str, Any]:
        """Those that were chosen, as `TextEnv` takes them."""
        chosen = {name: value for name in EnvironmentGroup.model_fields if (value := getattr(self, name))}
        return {name: value for name, value in chosen.items() if name != "env" and (name, value) != ("user", "auto")}


class RankGroup(BaseModel):
    """The ranking"""

    episodes: int = setting(200, "scenarios that each policy plays", ge=1, le=10**6)
    trials: int = setting(1, "times that it plays each of them; pass^k needs k", ge=1, le=64)
    max_new_tokens: int = setting(256, "most tokens in a turn of a Hugging Face model or a server", ge=1, le=32768)
    temperature: float = setting(0.0, "of those; above 0, they sample", ge=0, le=100)


class RankSettings(RankGroup, EnvironmentGroup, CommonSettings):
    policies: list[str] = setting([], "the policies and the files of episodes, as they were named")


class ServeGroup(BaseModel):
    """The server"""

    host: str = setting("127.0.0.1", "the address to listen on; any other lets other machines in", min_length=1)
    port: int = setting(8000, "the port to listen on; 0 takes a free one", ge=0, le=65535)
    max_sessions: int = setting(64, "most sessions at once", ge=1, le=4096)
    max_message_bytes: int = setting(2**16, "largest message that a client may send", ge=256, le=2**26)


class ServeSettings(ServeGroup, EnvironmentGroup, CommonSettings): ...
