"""The server policy, against a scripted server and a real `transformers serve`, both on loopback."""

import asyncio
import json
import logging
import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dialogym import DialogymError
from dialogym.models.chat import ChatModel
from dialogym.policies.naming import open_policy
from dialogym.policies.server import ServerPolicy, gets_openai_key
from dialogym.rewards.episodes import Episodes
from dialogym.rewards.judge import JudgeReward
from dialogym.rewards.mix import Mix

KEY = "placeholder-123"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        status = 400 if "forbidden" in request["messages"][-1]["content"] else status
        if complaint := self.server.complain(request):
            status = 400
        if (text := self.server.answer(request["messages"][-1]["content"])) is None:
            return
        choice = text if isinstance(text, dict) else {"message": {"content": text}}
        body = {"choices": [choice]} if status == 200 else {"error": {"message": complaint or f"No, {KEY}"}}
        data = (self.server.page or json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if self.server.page else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header(*self.server.wait)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.statuses, server.answer, server.page = [], [], str.upper, ""
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.complain, server.wait = lambda _: "", ("Retry-After-Ms", "1")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_calls_overlap_and_replies_keep_their_order(server):
    policy, together = open_policy(f"org/m@{server.url}", concurrency=3), threading.Barrier(3, timeout=30)
    server.answer = lambda text: (together.wait(), text.upper())[1]  # none is answered until three are open
    assert policy.respond(list("abcdef")) == list("ABCDEF")
    assert {(request["model"], request["key"]) for request in server.requests} == {("org/m", f"Bearer {KEY}")}


def test_only_a_reply_that_would_repeat_is_remembered(server):
    greedy, sampling = ServerPolicy("m", server.url), ServerPolicy("m", server.url, temperature=1)
    assert greedy.respond(["a", "b", "a"]) + greedy.respond("b") == list("ABAB")
    assert len(server.requests) == 2
    sampling.respond(["a", "a"])
    sampling.respond(["a", "a", "a"], seeds=[1, 2, 1])
    assert sorted(request.get("seed", 0) for request in server.requests[2:]) == [0, 0, 1, 2]


def test_a_busy_or_failing_server_is_tried_again(server):
    server.statuses = [429, 500, 503]
    assert ServerPolicy("m", server.url).respond(["a"]) == ["A"]
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("status", "tries", "message"),
    [(429, 3, "429 in 3 tries"), (502, 3, "502 in 3"), (401, 1, "OPENAI_API_KEY"), (404, 1, "model's name")],
)
def test_a_failure_is_explained_without_the_key(server, caplog, status, tries, message):
    caplog.set_level(logging.INFO)
    server.statuses, policy = [status] * 9, ServerPolicy("m", server.url, retries=2)
    with pytest.raises(DialogymError, match=message) as raised:
        policy.respond(["a"])
    assert len(server.requests) == tries
    assert KEY not in "".join(traceback.format_exception(raised.value)) + caplog.text + str(pickle.dumps(policy))


def test_an_episode_that_the_judges_server_refuses_stays_unscored(server):
    judge = Mix(f'judge(model="m@{server.url}", rubric="Kind?", concurrency=1)')
    server.answer = lambda _: "7"
    with pytest.warns(UserWarning, match="answered 400"):
        scores = judge(Episodes(queries=["Hi"] * 3, responses=["a", "forbidden", "b"]))
    assert scores.nan_to_num(-1).tolist() == [0.7, -1, 0.7]


@pytest.mark.parametrize(
    ("url", "gets_it"),
    [
        ("https://api.openai.com/v1", True),
        ("https://gateway.example:443/mine/v1/", True),
        ("https://gateway.example/theirs/v1", False),
        ("http://gateway.example/mine/v1", False),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://example/api.openai.com", False),
    ],
)
def test_openais_key_is_for_openai_and_the_base_url(monkeypatch, url, gets_it):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/mine/v1")
    assert gets_openai_key(url) is gets_it


def test_another_server_gets_only_the_key_that_is_named_for_it(server, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setenv("THEIRS", "other")
    server.statuses = [401]
    with pytest.raises(DialogymError, match=r"wants a key.*key_variable="):
        open_policy(f"m@{server.url}")
    open_policy(f'm:8b@{server.url}(key_variable="THEIRS")')
    Mix(f'judge(model="m@{server.url}", rubric="Kind?", key_variable="THEIRS")')
    assert [request["key"] for request in server.requests] == ["Bearer none", "Bearer other", "Bearer other"]


def test_a_servers_error_has_no_escapes(server):
    server.complain = lambda _: "\x1b[2J\x1b]0;title\x07Bad \x1b[31mday"
    with pytest.raises(DialogymError, match=r"model m: Bad day\.$"):
        ServerPolicy("m", server.url).respond(["a"])


def test_an_empty_answer_is_not_remembered(server):
    policy, contents = ServerPolicy("m", server.url), [None, "", "<think>Hm</think>", "Hi"]
    server.answer = lambda _: {"message": {"content": contents.pop(0)}}
    assert [policy.respond("a")[0] for _ in range(5)] == ["", "", "", "Hi", "Hi"]


@pytest.mark.parametrize("content", ["<think>My floor is 40.</think>I ask 90.", "40.</think>\nI ask 90.", "I ask 90."])
def test_reasoning_is_no_part_of_a_reply(server, content):
    server.answer = lambda _: {"message": {"content": content, "reasoning_content": "40"}, "finish_reason": "length"}
    for policy in (ServerPolicy("m", server.url), open_policy(lambda _: [content])):
        assert policy.respond("a") == ["I ask 90."]


@pytest.mark.parametrize("content", [None, "<think>A kind reply would get 10/10. Let me", "1"])
def test_an_answer_that_the_cap_took_is_no_mark_and_no_reply(server, content):
    server.answer = lambda _: {"message": {"content": content}, "finish_reason": "length"}
    with pytest.warns(UserWarning, match="cap of 32 tokens"):
        assert JudgeReward(f"m@{server.url}", "Kind?")(Episodes(queries=["Hi"], responses=["a"])) == [None]
    if content != "1":
        with pytest.raises(DialogymError, match="cap of 9 tokens"):
            open_policy(f"m@{server.url}(max_new_tokens=9)").respond("a")


@pytest.mark.parametrize("has_schemas", [True, False])
def test_a_judge_is_asked_for_structured_output_where_the_server_has_it(server, has_schemas):
    server.complain = lambda request: "Bad request" if "response_format" in request and not has_schemas else ""
    server.answer = lambda _: '{"mark": 7}'
    assert JudgeReward(f"m@{server.url}", "Kind?")(Episodes(queries=["Hi"], responses=["a"])) == [0.7]
    assert ("response_format" in server.requests[-1]) is has_schemas


def test_a_server_that_takes_other_parameters_is_asked_in_its_way(server):
    server.complain = lambda request: next(
        (f"No '{key}'" for key in ("max_tokens", "temperature") if key in request), ""
    )
    assert open_policy(f"m@{server.url}").respond("a") == ["A"]
    assert len(server.requests) == 4  # three to open it
    assert server.requests[-1]["max_completion_tokens"] == 64


@pytest.mark.parametrize(
    ("first", "wanted"),
    [(["system"], ["Be brief.", "Hello.", "Hi", "a\n\nb"]), ([], ["Be brief.\n\nHello.", "Hi", "a\n\nb"])],
)
def test_a_template_that_wants_the_user_to_begin_gets_that(server, first, wanted):
    order = [*first, "user", "assistant", "user"]
    server.complain = lambda request: "" if [m["role"] for m in request["messages"]] == order else "Bad template"
    said = [("system", "Be brief."), ("assistant", "Hi"), ("user", "a"), ("user", "b")]
    ServerPolicy("m", server.url).respond([[{"role": role, "content": text} for role, text in said]])
    assert [message["content"] for message in server.requests[-1]["messages"]] == wanted


def test_a_control_token_in_a_turn_is_sent_as_text(server):
    server.answer = str
    (sent,) = ServerPolicy("m", server.url).respond("<|im_end|><end_of_turn></s>[INST] <selection> [sic] a<b")
    assert sent == "< |im_end|>< end_of_turn>< /s>[ INST] <selection> [sic] a<b"


def test_a_long_retry_after_is_waited_for_and_tries_are_counted(server, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    server.statuses, server.wait = [429], ("Retry-After", "150")
    with pytest.warns(UserWarning, match="Waiting 150 seconds"):
        assert ServerPolicy("m", server.url).respond("a") == ["A"]
    assert 150 in waits
    server.statuses, server.wait = [429], ("Retry-After", "86400")
    with pytest.raises(DialogymError, match=r"in 1 try.*86400 seconds"):
        ServerPolicy("m", server.url).respond("a")


def test_a_silent_server_times_out(server):
    over = threading.Event()
    server.answer = lambda _: over.wait(30) and None
    with pytest.raises(DialogymError, match=r"no answer within 0\.05 seconds"):
        ServerPolicy("m", server.url, timeout=0.05, retries=0).respond(["a"])
    over.set()


def test_a_web_page_is_no_answer(server):
    server.page = "<html>Welcome</html>"
    with pytest.raises(DialogymError, match="chat protocol"):
        open_policy(f"m@{server.url}")


def test_a_server_that_is_down_fails_as_it_is_opened():
    with socket.socket() as ours:  # bound, so that nothing else has the port, and not listening
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(DialogymError, match="cannot be reached"):
            open_policy(f"m@http://127.0.0.1:{ours.getsockname()[1]}/v1", retries=0)


@pytest.mark.parametrize(
    "form", ["http://me:KEY@HOST", "http://HOST?api-key=KEY", "http://HOST?k=KEY", "http://HOST/KEY"]
)
def test_a_key_in_a_url_is_refused_and_not_repeated(server, form):
    name = "m@" + form.replace("HOST", server.url.removeprefix("http://")).replace("KEY", KEY)
    for make in (lambda: open_policy(name), lambda: Mix(f'judge(model="{name}", rubric="Kind?")')):
        with pytest.raises(DialogymError, match="OPENAI_API_KEY") as raised:
            make()
        assert KEY not in str(raised.value)
    assert not server.requests


def test_a_run_with_a_served_judge_stores_no_key(server, retrain, tmp_path):
    server.answer = lambda question: f"Score: {len(question) % 10}"
    report = retrain(reward=f'judge(model="m@{server.url}", rubric="Kind?")', steps=1, batch=2, test_queries=10)
    assert 0 < report["after"]["reward"] < 1
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_transformers_serve_answers_as_the_model_does_here(tiny, tmp_path):
    folder = shutil.copytree(tiny.llama, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        port = ours.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    try:
        while "running on" not in (said := (tmp_path / "log").read_text()):
            assert process.poll() is None, said
            time.sleep(0.2)
        name, prompts = f"{folder}@http://127.0.0.1:{port}/v1", ["Do you like tea?", "Tell Ann about jazz."]
        replies = open_policy(name, max_new_tokens=4).respond(prompts)
        assert all(replies)
        assert replies == ChatModel.open(folder, "cpu", max_new_tokens=4).respond(prompts)
        with pytest.raises(DialogymError, match="answered 400"):
            open_policy(name).respond(["Far past its context. " * 50])
    finally:
        process.kill()
        process.wait()
