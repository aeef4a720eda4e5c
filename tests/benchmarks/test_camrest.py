import json
import zipfile

import pytest

from dialogym.benchmarks import camrest
from dialogym.corpus.tool_calls import call_text
from dialogym.policies.naming import open_policy
from dialogym.progress import SILENT


def talk(*turns, split="test"):
    """Each of the user's turns is its words, then the food, area and price that stand after it."""
    said = []
    for words, *wishes in turns:
        state = {"restaurant": dict(zip(("food", "area", "price range"), wishes, strict=True))}
        said += [{"speaker": "user", "utterance": words, "state": state}, {"speaker": "system", "utterance": "Well."}]
    return {"data_split": split, "turns": said}


@pytest.fixture
def data(tmp_path):
    dialogues = [
        talk(("Cheap thai in the north.", "thai", "north", "cheap"), ("Or greek. Bye.", "greek", "north", "cheap")),
        talk(("Thai food.", "thai", "dontcare", ""), ("Is the east far?", "thai", "dontcare", "")),
        talk(("Thai food that costs little.", "thai", "", "cheap")),  # the expert does not know these words
        talk(("Anything in the north.", "", "north", "")),
        talk(("Thai food.", "thai", "", ""), split="train"),
    ]
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data/dialogues.json", json.dumps(dialogues))
    return str(tmp_path / "data.zip")


def test_the_expert_may_ask_what_is_open_and_is_not_told_what_it_missed(cli, run, data):
    arguments = "benchmark", "--run", run, "--only", "camrest", "--model", "expert"
    found = json.loads(cli(*arguments, "--camrest", data, "--json").out)["camrest"]
    assert (found["dialogues"], found["calls"], found["right"]) == (3, 2, pytest.approx(2 / 3))
    assert "--camrest" in cli(*arguments).error
    assert "is not CamRest676" in cli(*arguments, "--camrest", __file__).error


@pytest.mark.parametrize(("tool", "right"), [("search", 1 / 3), ("book", 0)])
def test_only_a_search_for_exactly_the_wishes_is_right(data, tool, right):
    agent = open_policy(lambda talks: [call_text(tool, {"food": "Thai"})] * len(talks))
    assert camrest.measure(agent, data, SILENT)["right"] == pytest.approx(right)
