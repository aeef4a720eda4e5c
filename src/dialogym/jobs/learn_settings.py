from dialogym.agents.settings import CHAT, NEGOTIATION, LearnSettings  # noqa: F401
