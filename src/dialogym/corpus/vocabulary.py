"""An old import path, until its last users have moved."""

from dialogym.corpus.text import BLANK, END, PAD, SPECIALS, UNK, Vocabulary

__all__ = ["BLANK", "END", "PAD", "SPECIALS", "UNK", "Vocabulary"]
