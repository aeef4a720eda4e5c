"""Old import paths, until their last users have moved."""

from dialogym.corpus.messages import content_of, is_empty, listed, messages_in, row_of, speaker_of, spelled_reply

__all__ = ["content_of", "is_empty", "listed", "messages_in", "row_of", "speaker_of", "spelled_reply"]
