from dialogym.agents.settings import ENVIRONMENTS, Sb3Settings  # noqa: F401
