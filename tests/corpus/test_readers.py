import csv
import gzip
import io
import json
import shutil
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dialogym.corpus.conversation import Conversation, split_of
from dialogym.corpus.readers import read_conversations
from dialogym.corpus.sources import MOST_CHARACTERS
from dialogym.errors import DialogymError
from dialogym.settings import Settings

SAMPLES = Path(__file__).parents[3] / "shared/data"
PAIRS = [["Hi there", 'Say "hi"'], ["Ça va?", "Fine"]]
ROWS = [{"query": query, "response": response} for query, response in PAIRS]


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def pairs(path, **options):
    found = read_conversations(Settings(data=[str(path)], **options))
    return [chat.turns[start : start + 2] for chat in found for start in chat.pair_starts("consecutive")]


def read(tmp_path, name, content, **options):
    write(tmp_path, {name: content})
    return pairs(tmp_path / name, **options)


def chat(role, text, names, query, response):
    return [{role: name, text: said} for name, said in zip(names, ("Be kind.", query, response), strict=True)]


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream := io.BytesIO())
    return stream.getvalue()


MESSAGES = [{"messages": chat("role", "content", ("system", "user", "assistant"), *pair)} for pair in PAIRS]
SHAREGPT = [{"id": 1, "conversations": chat("from", "value", ("system", "human", "gpt"), *pair)} for pair in PAIRS]
SAID, BY_TURNS = [*PAIRS[0], *PAIRS[1]], ["USER", "SYSTEM"] * 2
FORMS = [
    ("a.tsv", 'Hi there\tSay "hi"\nÇa va?\tFine\n'),
    ("a.tsv", '\ufeffQuery\tResponse\r\nHi there\t"Say ""hi"""\r\n\r\n\t\r\nÇa va?\tFine'),
    ("a.tsv", 'My chats\n\nid\tresponse\tquery\n1\tSay "hi"\tHi there\n2\tFine\tÇa va?\n'),
    ("a.tsv", 'Question\tAnswer\tLabel\n"Hi there\n"\tSay "hi"\t1\nÇa va?\tFine\t0\n'),
    ("a.csv", 'prompt,completion\nHi there,"Say ""hi"""\nÇa va?,Fine\n'),
    ("a.csv", '\ufeffChats, 2020;\r\n;\r\n QUERY ;Response\r\nHi there;"Say ""hi"""\r\n;\r\nÇa va?;Fine\r\n'),
    ("a.jsonl", '{"query": "Hi there", "response": "Say \\"hi\\""}\n\n["Ça va?", "Fine"]'),
    ("a.jsonl", '\ufeff{"SRC": "Hi there", "TRG": "Say \\"hi\\""}\r\n{"turns": ["Ça va?", "Fine"]}\r\n'),
    ("a.jsonl", "\n".join(map(json.dumps, MESSAGES))),
    ("a.json", "\n".join(map(json.dumps, ROWS))),
    ("a.json", json.dumps(ROWS, indent=1)),
    ("a.json", json.dumps({"train": PAIRS[:1], "valid": PAIRS[1:]})),
    ("a.json", json.dumps(SHAREGPT)),
    ("a.json", json.dumps(dict(zip(("queries", "responses"), zip(*PAIRS, strict=True), strict=True)))),
    ("a.json", json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]})),
    ("a.json", json.dumps({"columns": ["id", "src", "trg"], "data": [[7, *pair] for pair in PAIRS]})),
    ("a.json", json.dumps([{"conversation": [{"human": q, "assistant": r} for q, r in PAIRS]}])),
    ("a.json", json.dumps({"train": [{"utterances": [{"history": [q], "candidates": ["No", r]} for q, r in PAIRS]}]})),
    (
        "a.json",
        json.dumps({"turns": [{"speaker": who, "text": text} for who, text in zip(BY_TURNS, SAID, strict=True)]}),
    ),
    ("a.json", json.dumps([{"user": "ann", "text": q, "reply": r} for q, r in PAIRS])),
    ("a.csv", "Questions, answers\ncontext,response\n\"['Oh', 'Hi there']\",Say \"hi\"\nÇa va?,Fine"),
    ("a.csv", 'dialogue_id,turn,role,text\n1,2,ai,Say "hi"\n1,1,user,Hi there\n1,3,user,Ça va?\n1,4,ai,Fine'),
    ("a.txt", 'Hi there __eou__ Say "hi" __eou__\nÇa va? __eou__ Fine __eou__\n'),
    ("a.txt", '1 your persona: i ski.\n2 Hi there\tSay "hi"\t\tNo|Say "hi"\n3 Ça va?\tFine\n'),
    ("a.txt", 'text:Hi there\tlabels:Say "hi"\ntext:Ça va?\tlabels:Fine\tepisode_done:True\n'),
]


@pytest.mark.parametrize(("name", "content"), FORMS)
def test_each_text_form_gives_the_same_pairs_plain_or_gzipped(tmp_path, name, content):
    assert read(tmp_path, name, content) == read(tmp_path, f"{name}.gz", gzip.compress(content.encode())) == PAIRS


@pytest.mark.parametrize("rows", [ROWS, MESSAGES, [{"dialog": pair} for pair in PAIRS]])
def test_parquet(tmp_path, rows):
    assert read(tmp_path, "a.parquet", parquet(rows)) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", 'me,you\nHi there,Say "hi"\nÇa va?,Fine', {"query_column": "Me", "response_column": "you"}),
        ("a.csv", '7,Say "hi",Hi there\n8,Fine,Ça va?', {"query_column": "3", "response_column": "2"}),
        ("a.csv", 'Hi there;Say "hi"\nÇa va?;Fine', {"query_column": "1", "response_column": "2"}),
        ("a.tsv", '1\tHi there\tSay "hi"\n0\tÇa va?\tFine', {"query_column": "2", "response_column": "3"}),
        ("a.dat", 'Hi there~Say "hi"\nÇa va?~Fine', {"format": "tsv", "delimiter": "~"}),
        ("a.json", json.dumps([{"log": pair} for pair in PAIRS]), {"turns_column": "log"}),
        ("a.tsv", 'Hi there\tSay "hi"\nÇa va?\tFine'.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_flags_settle_what_the_file_leaves_open(tmp_path, name, content, options):
    with pytest.raises(DialogymError, match=name):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, **options) == PAIRS


texts = st.text("ab ,;\"'\n\té好|", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.lists(texts, min_size=2, max_size=2), min_size=1, max_size=4), st.sampled_from(",;"))
def test_whatever_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([["query", "response"], *rows])
    assert read(tmp_path_factory.mktemp("sheet"), "a.csv", text.getvalue()) == rows


def test_an_unbalanced_quote_swallows_nothing(tmp_path):
    assert read(tmp_path, "a.tsv", '"so\twhat\nhe said"\tno\n') == [['"so', "what"], ['he said"', "no"]]


def test_quotes_that_would_cost_a_cell_are_text(tmp_path):
    assert read(tmp_path, "a.tsv", 'query\tresponse\tlabel\n"Stop\tI said"\tyes') == [['"Stop', 'I said"']]


def test_replies_follow_what_they_answer_whatever_their_order(tmp_path):
    rows = [{"id": f"L{n}", "conversation_id": 1, "text": str(n), "reply-to": f"L{n - 1}"} for n in (3, 2, 1)]
    assert read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))) == [["1", "2"], ["2", "3"]]


def test_dailydialog_as_published_is_read_once_packed_or_not(tmp_path):
    lines = {split: f"in {split} __eou__ yes __eou__\n" for split in ("test", "train")}
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as outer:
        outer.writestr("daily/dialogues_text.txt", "".join(lines.values()))
        for split, line in lines.items():
            with zipfile.ZipFile(packed := io.BytesIO(), "w") as inner:
                inner.writestr(f"{split}/dialogues_{split}.txt", line)
            outer.writestr(f"daily/{split}.zip", packed.getvalue())
    shutil.unpack_archive(tmp_path / "all.zip", tmp_path)
    for folder in ("daily", "daily/.backup"):
        shutil.unpack_archive(tmp_path / "daily/train.zip", tmp_path / folder)
    assert pairs(tmp_path / "all.zip") == pairs(tmp_path / "daily") == [["in test", "yes"], ["in train", "yes"]]


def test_in_a_chat_only_the_assistant_responds(tmp_path):
    turns = [{"role": role, "content": str(n)} for n, role in enumerate(["user", "assistant"] * 2)]
    assert read(tmp_path, "a.json", json.dumps(turns)) == [["0", "1"], ["2", "3"]]


def test_empathetic_dialogues_quotes_nothing_and_a_gap_is_no_pair(tmp_path):
    rows = ["a,1,sad,p,1,Oh_comma_ no,,", 'a,2,sad,p,2,"Why,,,x|y', "a,4,sad,p,2,Later,,", "b,1,joy,p,1,Alone,,"]
    header = "conv_id,utterance_idx,context,prompt,speaker_idx,utterance,selfeval,tags"
    assert read(tmp_path, "a.csv", "\n".join([header, *rows])) == [["Oh, no", '"Why']]


def test_cornell_is_read_in_its_own_encoding_and_a_missing_line_is_no_pair(tmp_path):
    lines = [["L2", "u", "m", "B", "Fine"], ["L1", "u", "m", "A", "Ça va?"], ["L4", "u", "m", "A", "Bye"]]
    files = {
        "movie_lines.txt": "\n".join(map(" +++$+++ ".join, lines)).encode("cp1252"),
        "movie_conversations.txt": "u +++$+++ u +++$+++ m +++$+++ ['L1', 'L2', 'L3', 'L4']\n",
        "movie_titles_metadata.txt": "m +++$+++ A title",
    }
    write(tmp_path, files)
    assert pairs(tmp_path) == pairs(tmp_path / "movie_lines.txt") == PAIRS[1:]


def test_parallel_files_must_be_equally_long(tmp_path):
    write(tmp_path, {"train.src": "Hi there\nÇa va?\n", "train.tgt": 'Say "hi"\nFine\n'})
    assert pairs(tmp_path) == pairs(tmp_path / "train.src") == PAIRS
    write(tmp_path, {"train.tgt": "Fine\n"})
    with pytest.raises(DialogymError, match=r"train\.tgt"):
        pairs(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "", "is empty"),
        ("a.tsv", "query\tresponse\n", "is empty"),
        ("a.tsv", "a\tb\nno tab here\n", "line 2: expected a query and a response"),
        ("a.tsv", b"a\tb\ncaf\xe9\tb\n", "line 2: this is not UTF-8"),
        ("a.tsv", "a\tb\n".encode("utf-16-le"), "NUL bytes"),
        ("a.csv", "query,response\nwell, then,no\n", "line 2: it has 3 cells, and the header has 2"),
        ("a.csv", 'query,response\na,b\n"open,c\nd,e\n', "line 3: unexpected end"),
        ("a.csv", "conv_id,text\n1,a\n2,b\n1,c\n", "line 4: conv_id '1' comes back"),
        ("a.tsv", "Frage\tResponse\na\tb\n", "no known header"),
        ("a.tsv", "a\tb\nc\td\ne\tf\nhuman\tbot\n", "line 4: this looks like a header"),
        ("a.csv", "query,Query,response\na,b,c\n", "two columns are called query"),
        ("a.jsonl", '["a", "b"]\n{"query": ', "line 2: not valid JSON"),
        ("a.jsonl", '["a", "\\ud83d"]', "line 1: a text has half of an emoji"),
        ("a.jsonl", '{"me": "a", "you": "b"}', "line 1: expected .* found 'me', 'you'"),
        ("a.jsonl", "[" * 101 + "]" * 101, "limit of 100 levels"),
        ("a.json", "[" * 100_000, "limit of 100 levels"),
        ("a.tsv", "a\tb\n" + "c" * (MOST_CHARACTERS + 1), "line 2: it is past the limit of 10,000,000"),
        ("a.tsv.gz", gzip.compress(b"a\tb\n" * 999)[:-12], "Cannot read"),
        ("a.parquet", "no parquet", "not a readable Parquet"),
        ("a.zip", "no zip", "not a zip file"),
        ("a.docx", "a\tb", "Cannot tell the format"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(DialogymError, match=message) as error:
        read(tmp_path, name, content)
    assert name in str(error.value)


def test_dailydialog_zips_give_their_splits_and_not_their_labels(tmp_path):
    (tmp_path / "SOURCE.txt").write_text("Where this came from.")
    for split in ("train", "test"):
        with zipfile.ZipFile(tmp_path / f"{split}.zip", "w") as archive:
            archive.writestr(f"{split}/dialogues_{split}.txt", f"in {split} __eou__ yes __eou__\n")
            archive.writestr(f"{split}/dialogues_act_{split}.txt", "1 2\n")
    found = [(chat.turns, chat.split) for chat in read_conversations(Settings(data=[str(tmp_path)]))]
    assert found == [(["in test", "yes"], "test"), (["in train", "yes"], "train")]


@pytest.mark.parametrize(
    ("name", "split"),
    [("chat_val.tsv", "validation"), ("test/data.tsv", "test"), ("latest.tsv", None), ("my test/a.tsv", None)],
)
def test_a_files_split(name, split):
    assert split_of(Path(name)) == split


def test_pairs_are_consecutive_turns_and_neither_is_empty():
    conversation = Conversation(["a", "b", "c", "", "d", "e"])
    assert conversation.pair_starts("consecutive") == [0, 1, 4]
    assert conversation.pair_starts("alternate") == [0, 4]


def test_the_data_command_says_what_it_left_out_and_why(cli, tmp_path):
    train = [f"query {n}\tresponse {n}" for n in range(60)]
    test = ["Query 1!\tResponse 1.", "new one\tand more", "short\tno", "no answer\t", "[bold]a\x1b[2J\tb c"]
    write(tmp_path, {"train.tsv": "\n".join(train), "test.tsv": "\n".join(test[::-1])})
    assert json.loads(cli("data", ".", "--json").out)["left_out"] == {
        "pairs with an empty turn": 1,
        "pairs with a turn outside 2 to 24 tokens": 1,
        "test pairs that also occur in training": 1,
    }
    shown = cli("data", ".").out
    assert "[bold]a" in shown
    assert "\x1b" not in shown
    printed = [*map(json.loads, cli("data", "--pairs", "test.tsv").out.splitlines())]
    assert (len(printed), printed[1]) == (4, {"query": "short", "response": "no"})


@pytest.mark.skipif(not SAMPLES.exists(), reason="the samples are not beside the checkout")
@pytest.mark.parametrize(
    ("sample", "count"),
    [
        ("format_personachat", 66),
        ("format_empathetic", 17),
        ("format_cornell", 467),
        ("reddit_ccm", 10_000),
        ("dailydialog/test.zip", 6740),
    ],
)
def test_the_public_samples(sample, count):
    assert len(pairs(SAMPLES / sample)) == count
