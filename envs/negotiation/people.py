"""People's negotiations, in the two layouts of Lewis et al. (2017), "Deal or No Deal?"."""

import re
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

from dialogym.errors import DialogymError
from dialogym.files import read_text

Talk = tuple[tuple[bool, str], ...]
"""Turns in order: whether this side spoke, and what was said."""

_SIDE = r"\d+(?: \d+){5}"
_TALK = r"(?P<talk>(?:YOU|THEM): .*<selection>)"
_PLAIN = re.compile(rf"(?P<own>{_SIDE}) {_TALK} (?P<outcome>.* (?:agree|disagree)) (?P<other>{_SIDE})")
_TAGGED = re.compile(
    rf"<input> (?P<own>{_SIDE}) </input> <dialogue> {_TALK} </dialogue> <output> (?P<outcome>.*) </output> "
    rf"<partner_input> (?P<other>{_SIDE}) </partner_input>"
)
_TRAINING_FILES, _HELD_OUT_FILES = ("train.txt", "data.txt"), ("val.txt", "test.txt")
_HELD_OUT_ONE_IN = 12


class Negotiation(NamedTuple):
    """One talk, as one side saw it. Numbers are for books, hats and balls.

    `share` is what this side took in an agreed deal, and `is_refused` says that both chose to have no deal.
    Where the two sides' choices did not match, or one left, neither is set.
    """

    counts: tuple[int, ...]
    values: tuple[int, ...]
    partner_values: tuple[int, ...]
    talk: Talk
    share: tuple[int, ...] | None
    is_refused: bool

    @property
    def key(self) -> str:
        """The same for both sides' views of a talk."""
        return repr((self.counts, sorted([self.values, self.partner_values]), [text for _, text in self.talk]))


class Negotiations(NamedTuple):
    train: list[Negotiation]
    validation: list[Negotiation]
    test: list[Negotiation]


def read_negotiations(folder: str | Path) -> Negotiations:
    """Read `train.txt` or else `data.txt`, less every talk that `val.txt` or `test.txt` has from either side.

    In place of a missing `val.txt` or `test.txt`, a twelfth of the talks is held out by their text.
    """
    folder = Path(folder).expanduser()
    source = next((file for name in _TRAINING_FILES if (file := folder / name).is_file()), None)
    if source is None:
        raise DialogymError(
            f"{folder} is not a folder with data.txt or train.txt. Give --data the folder src/data/negotiate of "
            "https://github.com/facebookresearch/end-to-end-negotiator."
        )
    train, held_out = _read(source), []
    for part, name in enumerate(_HELD_OUT_FILES):
        if (folder / name).is_file():
            held_out.append(_read(folder / name))
        else:
            held_out.append([one for one in train if zlib.crc32(one.key.encode()) % _HELD_OUT_ONE_IN == part])
        keys = {one.key for one in held_out[-1]}
        train = [one for one in train if one.key not in keys]
    if not (train and all(held_out)):
        raise DialogymError(f"{folder} has too few negotiations to train on some and test on others. Add more.")
    return Negotiations(train, *held_out)


def copy_negotiations(source: Path, target: Path) -> None:
    """The files that `read_negotiations` may read, into a new folder."""
    target.mkdir()
    for name in (*_TRAINING_FILES, *_HELD_OUT_FILES):
        if (file := source.expanduser() / name).is_file():
            shutil.copyfile(file, target / name)


def _read(file: Path) -> list[Negotiation]:
    if not (text := read_text(file)).strip():
        raise DialogymError(f"{file} is empty. Fetch it again, or remove it.")
    lines = enumerate(text.splitlines(), 1)
    return [_parse(" ".join(line.split()), f"Line {number} of {file}") for number, line in lines if line.strip()]


def _parse(line: str, place: str) -> Negotiation:
    found = _PLAIN.fullmatch(line) or _TAGGED.fullmatch(line)
    if not found:
        raise DialogymError(
            f"{place} is not a negotiation. Mend or remove it. A line looks like this: 1 4 4 1 1 2 THEM: the hats "
            "for me <eos> YOU: <selection> item0=1 item1=0 item2=1 <eos> reward=6 agree 1 0 4 2 1 2"
        )
    own, other = (tuple(map(int, found[side].split())) for side in ("own", "other"))
    turns = [turn.strip().partition(" ") for turn in found["talk"].split("<eos>")]
    talk = tuple((speaker == "YOU:", text) for speaker, _, text in turns)
    outcome = "" if "disagree" in found["outcome"] else found["outcome"]
    share = tuple(map(int, re.findall(r"item\d=(\d+)", outcome)[:3]))
    if share and (len(share) < 3 or any(taken > count for taken, count in zip(share, own[::2], strict=True))):
        raise DialogymError(f"{place} has a choice that its items do not allow. Mend or remove it.")
    return Negotiation(own[::2], own[1::2], other[1::2], talk, share or None, bool(re.search("no.agreement", outcome)))
