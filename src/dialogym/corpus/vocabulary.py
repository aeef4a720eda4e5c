"""An old import path, until its last users have moved."""

from dialogym.corpus.text import BLANK as BLANK
from dialogym.corpus.text import END as END
from dialogym.corpus.text import PAD as PAD
from dialogym.corpus.text import SPECIALS as SPECIALS
from dialogym.corpus.text import UNK as UNK
from dialogym.corpus.text import Vocabulary as Vocabulary
