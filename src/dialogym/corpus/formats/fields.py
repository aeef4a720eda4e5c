"""Old import paths, until their last users have moved."""

from dialogym.corpus.messages import CHATS, CHOSEN, EARLIER, PROMPTS, field_name, first_of

__all__ = ["CHATS", "CHOSEN", "EARLIER", "PROMPTS", "field_name", "first_of"]
