"""Reading people's negotiations. The lines are made up, in the layouts of Lewis et al."""

import pytest

from dialogym.envs.negotiation.imitation import Record, read_negotiations
from dialogym.errors import DialogymError

TALK = "YOU: two hats for me <eos> THEM: sure <eos> YOU: <selection>"
OTHER_SIDE = "THEM: two hats for me <eos> YOU: sure <eos> THEM: <selection>"
DEAL = f"1 0 2 5 3 0 {TALK} item0=0 item1=2 item2=0 <eos> reward=10 agree 1 4 2 0 3 2"
SAME_DEAL = f"1 4 2 0 3 2 {OTHER_SIDE} item0=1 item1=0 item2=3 <eos> reward=10 agree 1 0 2 5 3 0"
REFUSED = "1 0 2 5 3 0 THEM: never <eos> YOU: <selection> no agreement <eos> reward=no agreement agree 1 4 2 0 3 2"
MISMATCH = "1 0 2 5 3 0 THEM: hm <eos> YOU: <selection> item0=1 item1=2 item2=3 <eos> reward=10 disagree 1 4 2 0 3 2"


def tagged(talk, output):
    sides = "<input> 1 0 2 5 3 0 </input>", "<partner_input> 1 4 2 0 3 2 </partner_input>"
    return f"{sides[0]} <dialogue> {talk} </dialogue> <output> {output} </output> {sides[1]}"


def test_both_layouts_are_read_and_neither_side_of_a_held_out_talk_is_trained_on(tmp_path):
    (tmp_path / "data.txt").write_text("\r\n".join([DEAL, SAME_DEAL, "", REFUSED, MISMATCH]), "utf-8-sig")
    (tmp_path / "val.txt").write_text(tagged("YOU: <selection>", "<no_agreement> " * 6))
    (tmp_path / "test.txt").write_text(tagged(TALK, "item0=0 item1=2 item2=0 item0=1 item1=0 item2=3"))
    train, validation, test = read_negotiations(tmp_path)
    talk = ((True, "two hats for me"), (False, "sure"), (True, "<selection>"))
    assert test == [Record((1, 2, 3), (0, 5, 0), (4, 0, 2), talk, (0, 2, 0), False)]
    assert [(one.share, one.is_refused) for one in train + validation] == [(None, True), (None, False), (None, True)]


def test_a_lone_file_is_split_by_talk(negotiations):
    parts = read_negotiations(negotiations)
    assert sum(map(len, parts)) == 168
    assert sum(len({one.key for one in part}) for part in parts) == 84


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "not a folder with data.txt"),
        (f"{DEAL}\nhello", "Line 2 of .* is not a negotiation"),
        (DEAL.replace("item1=2", "item1=3"), "its items do not allow"),
        (DEAL, "too few"),
        ("\n", "data.txt is empty"),
    ],
)
def test_bad_data_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "data.txt").write_text(text)
    with pytest.raises(DialogymError, match=message):
        read_negotiations(tmp_path)
