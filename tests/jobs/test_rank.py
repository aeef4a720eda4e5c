"""`dialogym rank`: its figures, its files, resuming, and a server that fails."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import dialogym
from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.tool_calls import call_text, split_calls
from dialogym.envs.booking import Booking
from dialogym.envs.text import TextTask
from dialogym.jobs import rank
from dialogym.metrics.ranking import ranking
from dialogym.policies.server import ServerPolicy
from dialogym.progress import SILENT

AIRLINE = Path(__file__).resolve().parents[3] / "shared/data/tool_conversations/airline.jsonl.gz"
BOOKING = {"env": "Booking-v0", "progress": SILENT}


def episodes(**tasks):
    return [{"task_id": task, "reward": r, "success": r} for task, rewards in tasks.items() for r in rewards]


def stored(result, name):
    return [*map(json.loads, Path(result["run"], result["policies"][name]["file"]).read_text().splitlines())]


def test_the_figures_by_hand():
    failure = [{"task_id": "c", "reward": None, "success": None, "error": "Down."}]
    result = ranking(
        {
            "low": episodes(a=[0], b=[0], d=[1]),
            "none": failure,
            "high": episodes(a=[1, 1, 0], b=[1, 1], c=[None]) + failure,
        }
    )
    assert [*result["policies"]] == ["high", "low", "none"]
    high = result["policies"]["high"]
    assert [high["reward"], high["error"], *high["pass"]] == pytest.approx([5 / 6, 1 / 6, 5 / 6, 2 / 3, 0])
    assert [high[name] for name in ("scenarios", "episodes", "unscored", "failed")] == [2, 5, 1, 1]
    paired = {"first": "high", "second": "low", "scenarios": 2, "lead": 5 / 6, "error": 1 / 6}
    assert result["differences"][0] == pytest.approx(paired)
    assert (result["policies"]["none"]["reward"], result["differences"][1]["lead"]) == (None, None)


@pytest.mark.skipif(not AIRLINE.exists(), reason="needs tau-bench's conversations")
def test_the_published_figures_of_tau_bench(cli):
    figures = json.loads(cli("rank", AIRLINE, "--json").out)["policies"][str(AIRLINE)]
    assert [round(chance, 3) for chance in figures["pass"]] == [0.42, 0.273, 0.22, 0.2]


def test_policies_meet_the_test_user_in_the_same_scenarios_and_their_files_rank_again(cli):
    shown = cli("rank", "novice", "expert", "--env", "Booking-v0", "--episodes", 12, "--trials", 2, "--out", "a")
    assert shown.status == 0 and shown.out.index("expert") < shown.out.index("novice") and "pass^2" in shown.out
    assert Path("a/ranking.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads(Path("a/ranking.json").read_text()) | {"run": "a"}
    expert, novice = stored(result, "expert"), stored(result, "novice")
    tests = TextTask(1, "Booking-v0", user="test").prompts
    for rows in (expert, novice):
        assert [row["messages"][:2] for row in rows] == [tests[row["task_id"]] for row in expert]
    assert result["policies"]["expert"]["pass"] == [1, 1] and any(m["role"] == "tool" for m in expert[0]["messages"])
    means = np.reshape([row["reward"] for row in novice], (12, 2)).mean(1)
    assert 0 < means.mean() < 1 and result["differences"][0]["error"] == pytest.approx(
        means.std(ddof=1) / math.sqrt(12)
    )
    again = json.loads(cli("rank", "a/episodes/novice.jsonl", "--json").out)["policies"]["a/episodes/novice.jsonl"]
    assert again | {"file": ""} == result["policies"]["novice"] | {"file": ""}


def test_a_stopped_ranking_goes_on_to_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr(rank, "BATCH", 4)
    novice, batches = dialogym.open_agent("novice", "Booking-v0"), []

    def stopping(dialogues, seeds):
        batches.extend([1] * (len(dialogues[0]) == 2))
        if len(batches) == 3:
            raise KeyboardInterrupt
        return novice.respond(dialogues, seeds)

    options = BOOKING | {"episodes": 6, "trials": 2, "out": tmp_path / "stopped"}
    with pytest.raises(KeyboardInterrupt):
        dialogym.rank(stopping, **options)
    (file,) = (tmp_path / "stopped/episodes").iterdir()
    file.write_bytes(file.read_bytes()[:-9])  # as a power cut leaves it
    with pytest.raises(dialogym.DialogymError, match="started with trials = 2"):
        dialogym.rank(stopping, resume=True, **options | {"trials": 3})
    resumed = dialogym.rank(stopping, resume=True, **options)
    assert len(batches) == 5  # two more, for the five episodes that were left
    whole = dialogym.rank("novice", **options | {"out": tmp_path / "whole"})
    assert stored(resumed, *resumed["policies"]) == stored(whole, "novice")
    monkeypatch.setattr(Booking, "system", "Sell cars.")
    with pytest.raises(dialogym.DialogymError, match="scenarios have changed"):
        dialogym.rank(stopping, resume=True, **options)


def test_two_objects_of_one_class_are_both_ranked(tmp_path):
    agents = [dialogym.open_agent(name, "Booking-v0") for name in ("novice", "expert")]
    ranked = dialogym.rank(*agents, episodes=8, out=tmp_path / "a", **BOOKING)["policies"]
    assert [(name.partition(":")[2], own["reward"] == 1) for name, own in ranked.items()] == [
        ("Script#2", True),
        ("Script", False),
    ]


def test_someone_elses_ranking_runs_no_code_and_writes_through_no_link(cli, monkeypatch, tmp_path):
    Path("agent.py").write_text("reply = lambda dialogues: ['Hi.'] * len(dialogues)")
    assert cli("rank", "agent.py:reply", "--env", "Guess-v0", "--episodes", 2, "--out", "a").status == 0
    monkeypatch.setattr("platformdirs.user_state_dir", lambda _: tmp_path / "another user")
    assert "--trust-code" in cli("rank", "--resume", "--out", "a").error
    Path("mine").write_text("kept")
    Path("a/ranking.png").unlink()
    Path("a/ranking.png").symlink_to(Path("mine").resolve())
    next(Path("a/episodes").iterdir()).write_text("{}\n3\n")
    assert cli("rank", "--resume", "--out", "a", "--trust-code").status == 0 and Path("mine").read_bytes() == b"kept"
    assert "is a ranking, and has no agent" in cli("rank", "a", "--env", "Guess-v0").error


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ([], "", "Name the policies"),
        (["expert"], "", "needs a task"),
        (["expert", "expert", "--env", "Guess-v0"], "", "Give each once"),
        (["expert", "--env", "Negotiation-v0"], "", "Negotiation has no expert"),
        (["expert", "gone.py:agent", "--env", "Guess-v0"], "", "Cannot load the policy"),
        (["gone.jsonl"], "", "There is no file gone.jsonl"),
        (["a.jsonl"], '{"task_id": 1}', 'line 1: expected an episode with "task_id" and "reward"'),
        (["a.jsonl"], '{"task_id": 1, "reward": "good"}', "line 1: reward must be a number"),
        (["a.jsonl"], "", "holds no episode"),
    ],
)
def test_a_mistake_leaves_no_folder(cli, arguments, text, message):
    Path("a.jsonl").write_text(text)
    result = cli("rank", *arguments)
    assert result.status == 2 and message in result.error and not Path("runs").exists()


class Agent(BaseHTTPRequestHandler):
    """Booking's expert behind OpenAI's protocol, with native calls. `fails` gives a request's status."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        words, calls = split_calls(Booking().expert(Dialogue(request["messages"]), None))
        message = {"content": words or None, "tool_calls": calls} if self.server.reads_tools else {"content": "Hm."}
        length = len(str(request["messages"])) + self.server.reads_tools * len(str(request.get("tools")))
        answer = {"choices": [{"message": message}], "usage": {"prompt_tokens": length}}
        status = self.server.fails(request) or 200
        data = json.dumps(answer if status == 200 else {"error": {"message": self.server.complaint}}).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            "Retry-After-Ms": 1,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Agent) as server:
        server.requests, server.reads_tools, server.fails, server.complaint = [], True, lambda _: 0, "Overloaded"
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_calls_tools_and_its_failures_are_counted_apart_and_tried_again(server, cli):
    def chosen(request):
        return len(request["messages"]) > 3 and len(request["messages"][1]["content"]) % 2

    server.fails, name = lambda request: 500 * chosen(request), f"m@{server.url}(retries=0)"
    first = cli("rank", name, "--env", "Booking-v0", "--episodes", 6, "--out", "a", "--json")
    figures = json.loads(first.out)["policies"][name]
    assert 0 < figures["failed"] == 6 - figures["episodes"] < 6 and figures["success"] == figures["reward"] == 1
    assert "answered 500" in first.err and "--resume --out a" in first.err
    assert [tool["function"]["name"] for tool in server.requests[-2]["tools"]] == ["search", "book"]
    server.requests, server.fails = [], lambda _: 0
    again = json.loads(cli("rank", "--resume", "--out", "a", "--json").out)["policies"][name]
    assert (again["failed"], again["episodes"], again["success"]) == (0, 6, 1)
    assert all(map(chosen, (request for request in server.requests if len(request["messages"]) > 3)))


def test_each_trial_asks_the_server_and_a_passing_complaint_leaves_it_its_tools(server, tmp_path):
    server.complaint, server.fails = "error parsing tool call", lambda _: 500 * (len(server.requests) == 20)
    name = f"m@{server.url}(concurrency=1)"
    result = dialogym.rank(name, episodes=1, trials=5, out=tmp_path / "a", **BOOKING)
    assert result["policies"][name]["pass"] == [1] * 5 and len(server.requests) > 21
    assert all("tools" in request for request in server.requests[5:])
    assert sum(len(request["messages"]) == 2 and request["max_tokens"] > 1 for request in server.requests) == 5


def test_scenarios_of_two_tasks_are_not_paired_by_their_numbers(tmp_path):
    first = dialogym.rank("novice", episodes=4, out=tmp_path / "a", **BOOKING)
    file = Path(first["run"], first["policies"]["novice"]["file"])
    for env, paired in (("Booking-v0", 4), ("Guess-v0", 0)):
        result = dialogym.rank(file, "expert", episodes=4, out=tmp_path / env, env=env, progress=SILENT)
        assert result["differences"][0]["scenarios"] == paired


def test_a_server_that_goes_down_is_left_and_the_others_play_on(server, tmp_path):
    server.fails, name = lambda _: 503 * (len(server.requests) > 1), f"m@{server.url}(retries=0, concurrency=1)"
    result = dialogym.rank(name, "expert", episodes=70, out=tmp_path / "a", **BOOKING)
    assert [(each["reward"], each["failed"]) for each in result["policies"].values()] == [(1, 0), (None, 70)]
    assert len(server.requests) < 10


@pytest.mark.parametrize("refuses", [True, False])
def test_a_server_that_refuses_or_ignores_tools_is_told_them(server, refuses):
    server.reads_tools, server.complaint = False, "m does not support tools"
    server.fails = lambda request: 400 * (refuses and "tools" in request)
    env = TextTask(1, "Booking-v0")
    env.start(np.zeros(1, int), [np.random.default_rng(0)])
    messages = env.advance([call_text("search", {})]).infos[0]["messages"]
    policy = ServerPolicy("m", server.url)
    with pytest.warns(UserWarning, match="takes no tools"):
        assert policy.respond([messages]) == ["Hm."]
    system, *_, call, result = server.requests[-1]["messages"]
    assert "book(name: string" in system["content"] and "tools" not in server.requests[-1]
    assert call["content"] == call_text("search", {}) and result["role"] == "user"
    server.requests.clear()
    policy.respond([Dialogue(messages[:2], messages.extras)])
    assert len(server.requests) == 1
