from dialogym.rewards.mix import Watch  # noqa: F401
