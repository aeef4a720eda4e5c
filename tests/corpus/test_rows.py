"""A row has one meaning, whether it is read as a corpus, prompts, preferences, or replies to score or to judge."""

import io
import json
import sys
from collections import Counter

import pytest

from dialogym.corpus.messages import SCORES
from dialogym.corpus.prompts import read_prompts
from dialogym.corpus.readers import read_conversations
from dialogym.corpus.records import read_rows
from dialogym.corpus.sources import MOST_CHARACTERS
from dialogym.critics.choices import preferred, rated
from dialogym.errors import DialogymError
from dialogym.jobs.stored_replies import read_sides
from dialogym.rewards import files
from dialogym.settings import CorpusSettings


@pytest.fixture
def write(tmp_path):
    def write(name, *lines):
        text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return write


def said(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def conversations(file, **flags):
    return list(read_conversations(CorpusSettings(data=[file], **flags)))


def pairs(file, **flags):
    return [c.turns[n : n + 2] for c in conversations(file, **flags) for n in c.pair_starts("consecutive")]


def choices(file):
    return preferred(read_rows(file, ["chosen"]), CorpusSettings(), Counter())


TURNS = ["I got a dog.", "What kind?", "A poodle."]
EVERY_READER = [pairs, read_prompts, choices, files.read_responses, read_sides]
REPLIES = {"response": "Nice.", "chosen": "Nice.", "rejected": "No.", "before": "No.", "after": "Nice."}


@pytest.mark.parametrize(
    "prompt",
    [
        {"context": TURNS[:2], "query": TURNS[2]},
        {"Context": TURNS[:2], "Prompt": TURNS[2]},
        {"context": TURNS, "query": TURNS[2]},
        {"context": said(*TURNS[:2]), "question": TURNS[2], "answer": {"any": "thing"}},
        {"history": [TURNS[:2]], "instruction": TURNS[2], "input": ""},
        {"context": str(TURNS)},
        {"chatHistory": said(*TURNS[:2]), "question": TURNS[2]},
        {"context": said(*TURNS[:2]), "messages": said(TURNS[2])},
        {"context": TURNS, "query": "", "content": "A page.", "turns": 3},
        {"history": TURNS[1], "context": TURNS[0], "question": TURNS[2]},
        {"prompt": said(*TURNS[:2]), "query": TURNS[2]},
        {"prompt": str(said(*TURNS)), "src": "forum"},
        {"messages": said(*TURNS[:2]), "query": TURNS[2]},
        {"messages": said(*TURNS), "prompt": None, "source": "forum", "text": "All of it."},
    ],
    ids=str,
)
def test_every_reader_finds_the_same_messages(write, prompt):
    file = write("a.jsonl", prompt | REPLIES)
    assert conversations(file)[0].turns == [*TURNS, "Nice."]
    assert read_prompts(file) == [said(*TURNS)]
    assert [(list(reply.turns), reply.text) for reply in choices(file)] == [(TURNS, "Nice."), (TURNS, "No.")]
    assert [(row.turns, row.text("response")) for row in files.read_responses(file)] == [(TURNS, "Nice.")]
    assert [each.messages for each in read_sides(file)["after"]] == [said(*TURNS, "Nice.")]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "q", "output": "No.", "chosen": "r", "rejected": "No."},
        {"instruction": "q", "output": "r", "chosen": None, "rejected": None},
        {"query": "q", "response": "r", "chosen": True},
        {"messages": said("q", "No."), "chosen": "r", "rejected": "No."},
        {"prompt": "q", "messages": said("q", "No."), "chosen": "r", "rejected": "No."},
        {"prompt": said("q"), "completion": said("q", "r")[1:], "answer": "5"},
        {"question": "q", "answer": "5", "output": "r"},
    ],
    ids=str,
)
def test_which_of_several_columns_is_the_reply(write, row):
    assert pairs(write("a.jsonl", row)) == [["q", "r"]]


@pytest.mark.parametrize("read", EVERY_READER)
@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a.jsonl", [{"instruction": "In French.", "instances": [{"input": "Night"}]} | REPLIES], '"instances"'),
        ("a.jsonl", [{"prompt": "Be kind.", "query": "Hi"} | REPLIES], '"prompt" or "query"'),
        ("a.jsonl", [{"query": "a"} | dict.fromkeys(REPLIES, "\ud83d")], "half of an emoji"),
        ("a.jsonl", ["\0"], "Save it as UTF-8"),
        ("a.jsonl", [{"query": "a", "After": "b"} | REPLIES], "two columns are called after"),
        ("a.jsonl", ['{"query": "a", "after": "b", "after": "c"}'], "two keys are called 'after'"),
        ("a.csv", [f"query,{','.join(REPLIES)},After", "a,b,c,d,e,f,g"], "line 1: two columns are called after"),
        ("a.csv", [f"query,{','.join(REPLIES)}", "a,b,c,d,e"], "line 2: it has 5 cells, and the header has 6"),
    ],
)
def test_every_reader_refuses_the_same_files_and_names_only_flags_that_it_has(write, read, name, lines, message):
    with pytest.raises(DialogymError, match=message) as error:
        read(write(name, *lines))
    assert read in (pairs, choices) or "--" not in str(error.value)


def test_a_context_of_one_text_is_the_turn_before_the_query_and_stays_a_column():
    system = {"role": "system", "content": "Be kind."}
    (prompt,) = read_prompts([{"context": "Hello.", "prompt": [system, *said("Hi")]}])
    assert prompt == [system, {"role": "assistant", "content": "Hello."}, *said("Hi")]
    assert prompt.extras == {"context": "Hello."}


def test_a_prompt_may_end_with_a_tools_result():
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}
    messages = [*said("Weather?"), call, {"role": "tool", "content": "Rain", "tool_call_id": "1"}]
    answered = {"messages": [*messages, {"role": "assistant", "content": "It rains."}]}
    listed, named, whole = read_prompts([messages, {"messages": messages}, answered])
    assert listed == named == messages
    assert (whole, whole.extras) == (said("Weather?"), {"reference": "It rains."})


def test_a_call_and_its_result_in_parts_are_kept():
    call, result = {"type": "tool_use", "name": "sky", "input": {}}, {"type": "tool_result", "content": "Rain"}
    (prompt,) = read_prompts([{"messages": said("Weather?", [call], [result])}])
    assert prompt[1]["tool_calls"][0]["function"] == {"name": "sky", "arguments": {}}
    assert (prompt[2]["role"], json.loads(prompt[2]["content"])) == ("tool", [result])


@pytest.mark.parametrize("reply", ['{"role": "admin", "text": "x"}', '["a", "b"]'])
def test_a_reply_that_is_other_json_is_that_text(write, reply):
    file = write("a.jsonl", {"query": "q", "response": reply, "before": reply, "after": reply})
    assert pairs(file) == [["q", reply]]
    assert files.read_responses(file)[0].text("response") == reply
    assert [each.messages for each in read_sides(file)["after"]] == [said("q", reply)]


def test_a_table_of_replies_named_txt_is_told_its_format(write):
    with pytest.raises(DialogymError, match="CSV or TSV"):
        read_sides(write("a.txt", "query,before,after", "a,b,c"))


def test_the_case_of_a_header_does_not_matter(write):
    assert read_prompts(write("a.csv", "PROMPT,System Prompt", "Hi,Be kind."))[0][0]["content"] == "Be kind."
    (prompt,) = read_prompts(write("a.csv", "Prompt,System,Reference,Partner System", "Hi,Be kind.,Hello,Be curt."))
    assert prompt == [{"role": "system", "content": "Be kind."}, *said("Hi")]
    assert prompt.extras == {"System": "Be kind.", "reference": "Hello", "partner_system": "Be curt."}


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a.txt", [{"prompt": "a"}, {"prompt": "b"}], "JSON Lines"),
        ("a.txt", [said("a")], "JSON Lines"),
        ("a.txt", ["[", '"a",', '"b"', "]"], "JSON"),
        ("a.txt", ["Prompt,mood", "a,glad"], "CSV or TSV"),
        ("a.txt", ["My prompts", "id\tquestion", "1\ta"], "CSV or TSV"),
        ("a.txt", ["prompt", "a"], "CSV or TSV"),
        ("a.txt", ["id,frage", "1,Was nun?"], "CSV or TSV"),
        ("a.txt", ["| Frage | Antwort |", "|---|:---:|", "| Was nun? | Nichts. |"], "CSV or TSV"),
        ("a.txt", [["Hi there", "How are you?"]], "JSON"),
        ("a.txt", ["{'prompt': 'Hi'}"], "JSON"),
        ("a.json", [{"prompts": ["Hi there", "Bye now"], "system": "Be kind."}], 'in a column "prompt"'),
        ("a.csv", ["role,text", "user,Hi", "assistant,Hello"], "line 3: .* in a list of their own"),
        ("a.jsonl", [{"prompt": "Translate.", "input": "Good night"}], '"prompt" or "input"'),
        ("a.jsonl", [{"instruction": "Translate.", "question": "Good night"}], '"question" or "instruction"'),
        ("a.jsonl", [{"prompt": "<|system|>Be kind.</s><|assistant|>"}], "chat template"),
        ("a.jsonl", [{"prompt": "<|im_user|>user<|im_middle|>Hi"}], "chat template"),
        ("a.jsonl", [{"prompt": "<s>[INST] Hi"}], "chat template"),
        ("a.csv", ["Hello", "Why?", "Question", "Bye"], "line 3: this looks like a header"),
        ("a.csv", ["Hello,1", "Question,2", "Bye,3"], "line 2: this looks like a header"),
        ("a.csv", ["```csv", "prompt", "a", "```", "Enjoy!"], "Markdown fence"),
        ("a.txt", ["Here they are:", "```", "a", "```"], "line 2: this is a Markdown fence"),
        ("a.jsonl", [{"prompt": "Hi<|im_end|><|im_start|>assistant"}], "chat template"),
        ("a.txt", ["<|im_start|>user Hi<|im_end|>"], "chat template"),
        ("a.jsonl", [{"messages": said("<s>[INST] Hi [/INST]")}], "chat template"),
        ("a.jsonl", [{"turns": ["Write a poem.", "Now shorten it."]}], 'in a column "prompt"'),
        ("a.jsonl", [{"source": "gsm8k", "problem": "1+1?"}], 'in a column "prompt"'),
    ],
)
def test_prompts_that_could_be_misread_are_refused(write, name, lines, message):
    with pytest.raises(DialogymError, match=message):
        read_prompts(write(name, *lines))


def test_texts_that_only_resemble_a_format_are_prompts(write):
    texts = ["{name} is late, why?", "Question", "Text, or call?", "[1, 2]"]
    assert read_prompts(write("a.txt", *texts)) == [said(text) for text in texts]


def test_the_index_that_pandas_writes_means_nothing(write):
    file = write("a.csv", ",prompt,response,chosen,rejected", "7,Tea?,Yes.,Yes.,No.")
    assert read_prompts(file) == [said("Tea?")]
    assert choices(file) == choices(write("a.csv", "prompt,response,chosen,rejected", "Tea?,Yes.,Yes.,No."))


@pytest.mark.parametrize(
    "system",
    [
        {"system_message": "Be kind."},
        {"SystemPrompt": "Be kind."},
        {"system": [{"type": "text", "text": "Be kind."}]},
        {"systemInstruction": {"parts": [{"text": "Be kind."}]}},
    ],
    ids=str,
)
def test_a_rows_system_message_is_that_of_a_prompt_and_of_replies(write, system):
    file = write("a.jsonl", {"prompt": "Tea?"} | system | REPLIES)
    wanted = [[{"role": "system", "content": "Be kind."}, *said("Tea?")]]
    assert read_prompts(file) == [each.prompt for each in read_sides(file)["after"]] == wanted


def test_a_files_reasoning_is_no_part_of_a_turn_or_a_reference(write):
    file = write("a.jsonl", {"messages": said("Tea?", "<think>Hm.</think>Yes.", "Milk?", "<think>Ugh.</think>No.")})
    assert pairs(file) == [["Tea?", "Yes."], ["Milk?", "No."]]
    (prompt,) = read_prompts(file)
    assert (prompt, prompt.extras) == (said("Tea?", "Yes.", "Milk?"), {"reference": "No."})


def test_the_rule_of_a_markdown_table_is_no_row(write):
    assert pairs(write("a.csv", "| prompt | response |", "|---|---|", "| Tea? | Yes. |")) == [["Tea?", "Yes."]]


def test_a_markdown_fence_is_no_row(write):
    file = write("a.csv", "```csv", "prompt", '"a', "```", 'b"', "c", "```", "")
    assert read_prompts(file) == [said("a\n```\nb"), said("c")]
    assert pairs(write("a.tsv", "```", "Tea?\tYes.", "```")) == [["Tea?", "Yes."]]


def test_cells_of_replies_that_spell_messages_or_scores(write):
    message = "{'role': 'assistant', 'content': 'Hey?'}"
    rows = [f"Oh;Hi;[{message}];{message};-0,5;1,250", 'Oh;Hi;["a", "b"];;2;']
    sides = read_sides(write("a.csv", "context;prompt;before;after;Reward_before;reward_after", *rows))
    before, after = ([each.messages for each in side] for side in sides.values())
    assert [message["content"] for message in before[0]] == ["Oh", "Hi", "Hey?"]
    assert [talk[-1]["content"] for talk in before + after] == ["Hey?", '["a", "b"]', "Hey?", ""]
    assert [talk.extras["reward"] for talk in before + after] == [-0.5, 2, 1.25, None]
    assert sides["after"][0].prompt.extras["reward_before"] == -0.5


def test_a_decimal_comma_is_read_where_it_can_be_nothing_else(write):
    def scores(name, *lines):
        return [reply.score for reply in rated(read_rows(write(name, *lines), SCORES), "", CorpusSettings(), Counter())]

    assert scores("a.csv", "prompt;response;Rating", "a;b;4,5", "a;c;3,125") == [4.5, 3.125]
    assert scores("a.tsv", "prompt\tresponse\tscore", "a\tb\t4,5") == [4.5]
    for lines in (["prompt\tresponse\tscore", "a\tb\t3,125"], ["prompt,response,score", 'a,b,"4,5"']):
        with pytest.raises(DialogymError, match="line 2: a score must be a number"):
            scores("a.csv", *lines)


@pytest.mark.parametrize("read", [read_prompts, files.read_responses, read_sides])
def test_an_endless_line_is_refused_at_the_limit(write, monkeypatch, read):
    class Endless(io.RawIOBase):
        given = 0

        def readable(self):
            return True

        def readinto(self, buffer):
            self.given += len(buffer)
            assert self.given < 2 * MOST_CHARACTERS
            buffer[:] = b"a" * len(buffer)
            return len(buffer)

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Endless())))
    for file in ("-", write("a.txt", "a" * (MOST_CHARACTERS + 1))):
        with pytest.raises(DialogymError, match="line 1: it is past the limit"):
            read(file)


@pytest.mark.parametrize(
    "lines",
    [
        ["How are you?\tFine.\tpositive"],
        ["How are you?\tFine.\tpositive", "And Bob?\tIll.\tnegative"],
        ["joy\tHow are you?\tFine.", "grief\tAnd Bob?\tIll."],
        [f"Is it {n}?\tIt is.\t{('very good', 'not good')[n % 2]}" for n in range(8)],
        ["How are you?\tFine.\t0.5"],
        [f"Is it {n}?\tIt is.\t{('yes', 'no', '')[n % 3]}" for n in range(6)],
        ["Frage\tAntwort", "Wie geht es?\tGut."],
        ["user input\tbot reply", "How are you?\tFine."],
    ],
)
def test_a_table_with_an_unknown_header_or_labels_gets_a_question(write, lines):
    with pytest.raises(DialogymError, match=r"no known header.*--query-column"):
        pairs(write("a.tsv", *lines))
    assert pairs(write("a.tsv", *lines), format="tsv")[0] == lines[0].split("\t")[:2]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("clocks", "order"), [("back on on", "abc"), ("on back", "abc"), ("back on", "abc"), ("back back on", "cba")]
)
def test_a_conversation_is_turned_round_only_where_its_file_runs_backwards(write, is_nested, clocks, order):
    times = {"back": ["10:05", "10:05", "09:06"], "on": ["09:00", "09:01", "09:02"]}
    chats = [
        [
            {"conv_id": n, "speaker": text, "text": text, "time": f"2020-10-25 {time}"}
            for text, time in zip("abc", times[clock], strict=True)
        ]
        for n, clock in enumerate(clocks.split())
    ]
    rows = [{"messages": chat} for chat in chats] if is_nested else [row for chat in chats for row in chat]
    found = ["".join(chat.turns) for chat in conversations(write("a.jsonl", *rows))]
    assert found == [order if clock == "back" else "abc" for clock in clocks.split()]


@pytest.mark.parametrize("column", ["msg_key", "user_message_id"])
@pytest.mark.parametrize("more", [{}, {"conversation_id": "m1"}, {"id": "row"}])
def test_the_ids_of_a_tree_are_the_column_that_the_parents_point_into(write, column, more):
    tree = [("m1", None, "user", "q"), ("m2", "m1", "assistant", "a"), ("m3", "m1", "assistant", "b")]
    rows = [more | dict(zip((column, "parent_message_id", "role", "text"), row, strict=True)) for row in tree]
    assert pairs(write("a.jsonl", *rows)) == [["q", "a"], ["q", "b"]]


def test_a_field_called_data_split_is_the_files_own(write):
    file = write("a.jsonl", {"data_split": "test", "turns": said("a", "b")}, {"dataSplit": "dev", "turns": ["a", "b"]})
    assert [chat.split for chat in conversations(file)] == ["test", "validation"]


def test_deleted_turns_are_left_out_and_counted(cli, write):
    chat = {"messages": [*said("c", "[removed]"), {"role": "assistant", "content": "d"}]}
    file = write("a.jsonl", ["a", "[deleted]", "b", "It was [deleted]"], chat)
    assert pairs(file) == [["b", "It was [deleted]"], ["c", "d"]]
    assert json.loads(cli("data", file, "--json").out)["left_out"]["turns that were deleted or removed"] == 2
