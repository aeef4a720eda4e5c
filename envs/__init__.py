"""The environments: those of tokens, which the cascade plays, and those of text, each of which is a `Scenario`."""

import gymnasium


def full_id(name: str) -> str:
    """`Chat` and `Chat-v0` stand for `dialogym/Chat-v0`. Any other name stays as it is."""
    ours = f"dialogym/{name.removeprefix('dialogym/').removesuffix('-v0')}-v0"
    return ours if ours in gymnasium.registry and name not in gymnasium.registry else name
