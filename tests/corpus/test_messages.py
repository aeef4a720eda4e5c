"""Files of messages, preferences and trees, in the shapes of the public corpora, with texts of our own."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from dialogym.corpus import records
from dialogym.corpus.prepare import build_corpus
from dialogym.corpus.readers import read_conversations
from dialogym.corpus.rows import Row
from dialogym.errors import DialogymError
from dialogym.settings import CorpusSettings

SHORT = [("Ann", "Hi Bob"), ("Ann", "are you there?"), ("Bob", "Yes I am here")]
SPEAKERS, TEXTS = zip(*SHORT, strict=True)
ONE_PAIR = [["Hi Bob are you there?", "Yes I am here"]]


def pairs(path, **options):
    found = read_conversations(CorpusSettings(data=[str(path)], **options))
    return [chat.turns[start : start + 2] for chat in found for start in chat.pair_starts("consecutive")]


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_text(content, encoding="utf-8")
    return pairs(tmp_path / name, **options)


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def table(header, row):
    rows = [row.format(n=n, who=who, text=text) for n, (who, text) in enumerate(SHORT)]
    return "\n".join([header, *rows])


def user(content, **more):
    return {"role": "user", "content": content, **more}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def other(role):
    return {"role": role, "content": "{...}"}


EXPORT = [{"id": n, "author": {"id": who}, "content": text} for n, (who, text) in enumerate(SHORT)]
NEWEST_FIRST = [{"sender_name": who, "timestamp_ms": n, "content": text} for n, (who, text) in enumerate(SHORT)][::-1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table("conversation_id,speaker,text", "1,{who},{text}")),
        ("a.csv", table("Sr No.,Utterance,Speaker,Dialogue_ID,Utterance_ID", "{n},{text},{who},0,{n}")),
        ("a.csv", table("folder,dialogueID,date,from,to,text", "3,1.tsv,2008-04-23T14:5{n}:00.000Z,{who},,{text}")),
        ("a.csv", table("dialog_id,participant,text", "1,{who},{text}")),
        ("a.csv", table("speaker,text", "{who},{text}")),
        ("a.csv", "speaker,text\nAnn:,Hi Bob\n ANN ,are you there?\nBob,Yes I am here"),
        ("a.jsonl", json.dumps([{"speaker": who, "text": text} for who, text in SHORT], indent=1)),
        ("a.tsv", table("Name\tText", "{who}\t{text}")),
        ("a.csv", table("AuthorID,Author,Date,Content,Attachments", "{who}1,{who},1/2/2024,{text},")),
        ("a.json", json.dumps([{"speaker": who, "text": text} for who, text in SHORT])),
        ("a.json", json.dumps({"guild": {"id": 1}, "messages": EXPORT})),
        ("a.json", json.dumps({"participants": [{"name": "Ann"}], "messages": NEWEST_FIRST})),
        ("a.jsonl", lines({"messages": [user("Hi Bob"), user("are you there?"), bot("Yes I am here")]})),
        ("a.jsonl", lines([[who == "Bob", text] for who, text in SHORT])),
        ("a.jsonl", lines({"dialogue": TEXTS, "speakers": SPEAKERS})),
        ("a.jsonl", lines({"dialogue_id": "d", "turns": {"speaker": [0, 0, 1], "utterance": TEXTS}})),
    ],
)
def test_a_speakers_consecutive_messages_are_one_turn(tmp_path, name, content):
    assert read(tmp_path, name, content) == ONE_PAIR


@pytest.mark.parametrize(
    ("row", "speaker", "text"),
    [
        ("2008-04-23T14:5{n}:00.000Z\t{who}\t\t{text}", "2", "4"),
        ("Mon Jan  6 10:0{n}:00 EST 2020\t{who}\tall\t{text}", "2", "4"),
        ("6 January 2020 at 9:0{n} PM\t{who}\tall\t{text}", "2", "4"),
        ("[10:0{n}]\t{who}\t{text}", "2", "3"),
        ("{who}\t{text}", "1", "2"),
        ("room one\t{who}\t{text}", "2", "3"),
    ],
)
def test_a_log_with_no_header_gets_the_flags_that_read_it(tmp_path, row, speaker, text):
    with pytest.raises(DialogymError, match=f"--speaker-column {speaker} --turns-column {text}"):
        read(tmp_path, "a.tsv", table("", row))
    assert pairs(tmp_path / "a.tsv", speaker_column=speaker, turns_column=text) == ONE_PAIR


def test_short_queries_that_repeat_are_no_names(tmp_path):
    assert len(read(tmp_path, "a.tsv", "Hi\tHello\nHi\tHey\nBye\tSee you")) == 3


def test_a_turn_that_tells_the_time_is_no_time(tmp_path):
    assert len(read(tmp_path, "a.tsv", "See you at 10:30\tFine\nMay 5 suits me\tGood")) == 2


def test_a_table_of_messages_with_no_known_speaker_says_so(cli, tmp_path):
    (tmp_path / "a.csv").write_text(table("conv_id,sprecher,text", "1,{who},{text}"))
    assert "--speaker-column" in cli("data", "a.csv", "--json").out
    assert "--speaker-column" not in cli("data", "a.csv", "--json", "--speaker-column", "sprecher").out


@pytest.mark.parametrize("column", ["Scene_ID", "ticket_no", "call"])
def test_a_column_of_conversations_under_another_name_is_asked_for(tmp_path, column):
    with pytest.raises(DialogymError, match=f"--conversation-column {column.lower()}"):
        read(tmp_path, "a.csv", table(f"{column},Speaker,Text", "1,{who},{text}") + "\n2,Cy,Later")
    assert pairs(tmp_path / "a.csv", conversation_column=column) == ONE_PAIR
    assert pairs(tmp_path / "a.csv", conversation_column="none") == [*ONE_PAIR, ["Yes I am here", "Later"]]


def test_a_person_called_agent_is_no_assistant_and_an_owner_is_no_speaker(tmp_path):
    assert len(read(tmp_path, "a.csv", "conv_id,speaker,text\n1,Ann,a\n1,Agent,b\n1,Bob,c")) == 2
    assert len(read(tmp_path, "a.csv", "conv_id,user_id,text\n1,7,a\n1,7,b\n1,7,c")) == 2


TWO = [user("q1"), bot("r1"), user("q2"), bot("r2")]
FIRST, LAST, BOTH = [["q1", "r1"]], [["q2", "r2"]], [["q1", "r1"], ["q2", "r2"]]
TRANSCRIPT = "\n\nHuman: q1\n\nAssistant: r1\n\nHuman: q2\n\nAssistant:"
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in TWO]
BY_TYPE = [("human", "q1"), ("ai", "Let me check."), ("tool", "7"), ("ai", "r1")]
CALL = bot("Let me check.", tool_calls=[{"id": "1"}])


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"prompt": "q1", "completion": "r1", "label": False}, []),
        ({"prompt": "q1", "completion": "r1", "label": 0}, []),
        ({"prompt": TWO[:1], "completion": TWO[1:2], "label": True}, FIRST),
        ({"instruction": "q1", "input": "", "output": "r1", "kto_tag": False}, []),
        ({"question": "q1", "answer": "r1", "label": 0}, FIRST),
        ({"Context": "q1 __eou__ __eot__ q2 __eou__ __eot__ ", "Utterance": "r2 __eou__", "Label": 1.0}, LAST),
        ({"Context": "q1 __eou__ __eot__ ", "Utterance": "r2 __eou__", "Label": 0.0}, []),
        ({"messages": TWO, "label": False}, FIRST),
        ({"messages": [user("q1"), bot("r1", weight=0), user("q2"), bot("r2", weight=1)]}, LAST),
        ({"conversations": SHAREGPT[:3], "chosen": SHAREGPT[3], "rejected": {"from": "gpt", "value": "no"}}, BOTH),
        ({"messages": TWO[:3], "completion": "r2"}, BOTH),
        ({"prompt": "q1", "chosen": "r1", "rejected": "no"}, FIRST),
        ({"prompt": "q1", "chosen": f"[{TWO[0]}\n {TWO[1]}]"}, FIRST),
        ({"query": "q1", "response": "r1", "history": [{"page": 3}]}, FIRST),
        ({"prompt": TWO[:3], "chosen": TWO[3:], "rejected": [bot("no")]}, LAST),
        ({"prompt": "q1", "chosen": TWO[:2], "rejected": [TWO[0], bot("no")], "messages": TWO[:2]}, FIRST),
        ({"prompt": "q2", "chosen": TWO, "rejected": [*TWO[:3], bot("no")]}, BOTH),
        ({"chosen": f"{TRANSCRIPT} r2", "rejected": f"{TRANSCRIPT} no"}, BOTH),
        ({"prompt": TRANSCRIPT, "chosen": " r2", "rejected": " no"}, LAST),
        ({"input": {"messages": TWO[:1]}, "preferred_output": TWO[1:2], "non_preferred_output": [bot("no")]}, FIRST),
        ({"instruction": "q2", "output": "r2", "history": [["q1", "r1"]]}, LAST),
        ({"messages": [user("q1"), other("tool_call"), other("tool_response"), bot("r1")]}, FIRST),
        ({"messages": [user("q1"), CALL, other("ipython"), other("tool"), bot("r1"), *TWO[2:]]}, BOTH),
        ({"messages": [user("q1"), CALL, user([{"type": "tool_result", "content": "7"}]), bot("r1")]}, FIRST),
        ({"messages": [user("q1"), bot("Let me check."), other("search_results"), bot("r1")]}, FIRST),
        ({"messages": [user("q1"), {"type": "function_call"}, {"type": "function_call_output"}, bot("r1")]}, FIRST),
        ({"messages": [{"type": kind, "content": text} for kind, text in BY_TYPE]}, FIRST),
        ({"messages": [user("q1"), bot(None, tool_calls=[{}]), *TWO[2:]]}, LAST),
        ({"prompt": [other("system"), user("q1"), CALL, other("tool")], "completion": [bot("r1")]}, FIRST),
        ({"prompt": [user("q1")], "completion": [CALL, other("tool"), bot("r1")]}, FIRST),
        ({"messages": [user([{"type": "text", "value": "q1"}, {"type": "image_url", "value": "x"}]), TWO[1]]}, FIRST),
    ],
)
def test_only_good_answers_to_a_user_make_pairs(tmp_path, record, wanted):
    assert read(tmp_path, "a.jsonl", lines(["a", "b"], record))[1:] == wanted
    assert read(tmp_path, "a.json", json.dumps([["a", "b"], record]))[1:] == wanted


def test_a_label_of_0_says_bad_where_the_flag_says_so(tmp_path):
    assert read(tmp_path, "a.csv", "query,response,ok\nq1,r1,1\nq2,r2,0", label_column="ok") == FIRST
    assert read(tmp_path, "a.csv", "query,response,label\nq1,r1,TRUE\nq2,r2,FALSE") == FIRST
    assert pairs(tmp_path / "a.csv", label_column="none") == BOTH


def test_a_rejected_reply_makes_no_pair_and_is_counted(cli, tmp_path):
    row = {"chosen": f"{TRANSCRIPT} r2", "rejected": f"{TRANSCRIPT} no"}
    assert [message.text for message in Row("here", row).thread(rejected=True)] == ["q1", "r1", "q2", "no"]
    assert read(tmp_path, "a.jsonl", lines(row)) == BOTH
    assert json.loads(cli("data", "a.jsonl", "--json").out)["left_out"]["replies marked as bad or rejected"] == 1


def flat(parent_key, **more):
    rows = [("q", None, "prompter"), ("a", "q", "assistant"), ("b", "q", "assistant"), ("c", "b", "prompter")]
    rows += [("d", "c", "assistant"), ("gone", "q", "assistant")]
    return [
        {"message_id": text, parent_key: parent, "role": role, "text": text, "deleted": text == "gone", **more}
        for text, parent, role in rows
    ]


def nested(rows, row):
    return row | {"replies": [nested(rows, reply) for reply in rows if reply["parent_id"] == row["message_id"]]}


FLAT = flat("parent_id", message_tree_id="q")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines(*FLAT)),
        ("a.jsonl", lines(*flat("parent_id")[::-1])),
        ("a.json", json.dumps(flat("parent_message_id"))),
        ("a.jsonl", lines({"messages": flat("parentId")})),
        ("a.jsonl", lines({"message_tree_id": "q", "prompt": nested(FLAT, FLAT[0])})),
        ("a.json", json.dumps(nested(FLAT, FLAT[0]))),
    ],
)
def test_a_tree_is_one_conversation_with_a_pair_for_each_reply_of_the_assistant(tmp_path, name, content):
    assert sorted(read(tmp_path, name, content)) == [["c", "d"], ["q", "a"], ["q", "b"]]
    assert len(list(read_conversations(CorpusSettings(data=[str(tmp_path)])))) == 1


def test_a_reply_in_a_tree_has_its_own_branch_as_context(tmp_path):
    rows = [row | {"message_tree_id": n, "text": f"{row['text']} {n}"} for n in range(40) for row in FLAT]
    (tmp_path / "a.jsonl").write_text(lines(*sorted(rows, key=lambda row: row["message_id"])))
    settings = CorpusSettings(data=[str(tmp_path)])
    corpus = build_corpus(read_conversations(settings), settings)
    contexts = {(corpus.response(p)[0], *(text[0] for text in corpus.context(p))) for p in corpus.split("train")}
    assert contexts == {("a",), ("b",), ("d", "q", "b")}


def test_in_a_chat_where_few_messages_quote_another_the_rest_follow_in_order(tmp_path):
    rows = "conv_id,id,reply_to,speaker,text\n1,1,,Ann,a\n1,2,,Bob,b\n1,3,,Ann,c\n1,4,1,Cy,d\n1,5,,Ann,e"
    assert read(tmp_path, "a.csv", rows) == [["a", "b"], ["b", "c"], ["a", "d"], ["d", "e"]]


def test_a_calls_id_is_no_conversations_id(tmp_path):
    chat = [user("q1"), bot(None, tool_call_id=None), other("tool") | {"tool_call_id": "7"}, bot("r1")]
    assert read(tmp_path, "a.json", json.dumps([{"tool_call_id": None} | message for message in chat])) == FIRST


def test_ids_that_pandas_or_reddit_spell_otherwise_still_link(tmp_path):
    assert read(tmp_path, "a.csv", "id,parent_id,text\n1,,q\n2,1.0,a\n3,t1_1,b") == [["q", "a"], ["q", "b"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,parent_id,text\n1,2,a\n2,1,b", "line 2: .* in a circle"),
        ("a.csv", "id,parent_id,text\n1,,a\n1,1,b", "line 3: two messages have the id '1'"),
        ("a.csv", "speaker,text\nAnn,a\nAnn,b", "only 1 messages that continue"),
        ("a.jsonl", lines({"chosen": "a", "rejected": "b"}), "--query-column"),
        ("a.csv", "turn,speaker,text\n1,A,a\n2,B,b\n1,A,c", "turn starts again.*--conversation-column"),
        ("a.xlsx", "", "Save the sheet as CSV"),
        ("a.yaml", "- - a\n  - b", "Convert it to JSON"),
        ("a.txt", "12/31/20, 10:00 PM - Ann: Hi Bob", "Convert it to a CSV file"),
    ],
)
def test_a_refusal_names_the_way_out(tmp_path, name, content, message):
    with pytest.raises(DialogymError, match=message) as error:
        read(tmp_path, name, content)
    assert "--format" not in str(error.value)


def test_parlai_has_bars_between_labels(tmp_path):
    assert read(tmp_path, "a.txt", "1 Hi\tHello|Hey\n2 a|b\tc__PIPE__d") == [["Hi", "Hello"], ["a|b", "c|d"]]


def test_what_datasets_writes_for_messages_of_uneven_shape(tmp_path):
    texts = pyarrow.array([json.dumps(user("q1", name="ann")), json.dumps(bot("r1"))], pyarrow.json_())
    data = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], texts)})
    pyarrow.parquet.write_table(data, tmp_path / "a.parquet")
    (folder := tmp_path / "saved/test_sft").mkdir(parents=True)
    for name in ("data-00000-of-00001.arrow", "cache-12ab.arrow"):
        with pyarrow.ipc.new_stream(folder / name, data.schema) as stream:
            stream.write_table(data)
    for name in ("state.json", "dataset_info.json", "../dataset_dict.json"):
        (folder / name).write_text('{"a": 1}')
    assert pairs(tmp_path / "a.parquet") == pairs(folder.parent) == FIRST
    assert next(read_conversations(CorpusSettings(data=[str(folder.parent)]))).split == "test"


def test_a_convokit_folder(tmp_path):
    rows = [{"id": n, "speaker": who, "text": text, "reply-to": n - 1} for n, (who, text) in enumerate(SHORT)]
    (tmp_path / "utterances.jsonl").write_text(lines(*(row | {"conversation_id": 0} for row in rows)))
    for name in ("speakers", "conversations", "corpus", "index"):
        (tmp_path / f"{name}.json").write_text('{"a": {"meta": {}}}')
    assert pairs(tmp_path) == ONE_PAIR


def test_json_that_unpacks_past_the_limit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MOST_JSON_SIZE", 1000)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b"[\xff\n" + b"\n" * 1000))
    with pytest.raises(DialogymError, match="past the limit"):
        pairs(tmp_path)


def test_a_long_log_is_one_conversation_that_can_still_be_split_and_data_says_what_it_did(cli, tmp_path):
    rows = [f"{'AB'[n % 2]},message {n}" for n in range(401)]
    (tmp_path / "a.csv").write_text("\n".join(["speaker,text", *rows, "A,and more", "system,B left"]))
    found = json.loads(cli("data", "a.csv", "--json").out)
    assert [found["counts"][key] for key in ("conversations", "train", "validation", "test")] == [1, 280, 60, 60]
    assert found["merged"] == {"messages that continue their speaker's turn": 1}
    assert found["left_out"] == {"system messages, tool calls and tool output": 1}
    assert "one conversation" in cli("data", "a.csv").out
    assert "--conversation-column" in cli("data", "a.csv", "--pairs").err
