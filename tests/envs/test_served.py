"""`dialogym serve`, as OpenEnv's own client and `verifiers` use it."""

import asyncio
import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import gymnasium
import httpx
import pytest
import tomli_w
import uvicorn

import dialogym
from dialogym.envs.booking import Booking
from dialogym.envs.text import TextEnv
from dialogym.experiments import serve

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("openenv"), reason="needs the openenv extra")]
SESSIONS, SECRET = 32, "swordfish"
EXPERT = dialogym.open_agent("expert", "Booking-v0")


class Leaky(Booking):
    def user(self, text):
        return super().user(text) if text != "Break." else {}[SECRET]

    def outcome(self):
        return super().outcome() | {"answer": SECRET}


@pytest.fixture(scope="module")
def served():
    """The URL of the command, which runs in a thread."""
    running = queue.SimpleQueue()

    class Server(uvicorn.Server):
        def run(self, sockets):
            running.put((self, *sockets[0].getsockname()))
            super().run(sockets)

    dialogym.register("tests/Leaky-v0", Leaky)
    options = f"--env tests/Leaky-v0 --port 0 --max-sessions {SESSIONS} --max-message-bytes 2000".split()
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(uvicorn, "Server", Server)
        thread.submit(serve.main, options).add_done_callback(running.put)
        server, host, port = running.get()
        del gymnasium.registry["tests/Leaky-v0"]
        try:
            assert host == "127.0.0.1"
            yield f"http://{host}:{port}"
        finally:
            server.should_exit = True


def client(url):
    from openenv import GenericEnvClient

    return GenericEnvClient(base_url=url)


def test_32_sessions_at_once_play_as_gymnasium_does_and_one_more_is_refused(served):
    async def play(env, seed):
        results = [await env.reset(seed=seed)]
        await everyone.wait()
        while not results[-1].done:
            results.append(await env.step({"text": EXPERT.respond([results[-1].observation["messages"]])[0]}))
        return results, await env.state()

    async def play_all():
        clients = [await client(served).connect() for _ in range(SESSIONS)]
        played = await asyncio.gather(*map(play, clients, range(SESSIONS)))
        async with connect(f"ws{served[4:]}/ws") as extra:
            assert json.loads(await extra.recv())["data"]["code"] == "CAPACITY_REACHED"
        for env in clients:
            await env.close()
        return played

    from websockets.asyncio.client import connect

    everyone, local = asyncio.Barrier(SESSIONS), TextEnv(scenario="Booking-v0")
    for seed, (results, state) in enumerate(asyncio.run(play_all())):
        text, info = local.reset(seed=seed)
        for result in results:
            assert [result.observation[key] for key in ("text", "messages", "tools")] == [
                text,
                *map(info.get, ("messages", "tools")),
            ]
            if not result.done:
                text, _, _, _, info = local.step(EXPERT.respond([info["messages"]])[0])
        assert (results[-1].reward, results[-1].observation["success"]) == (1, True)
        assert state.keys() == {"episode_id", "step_count"} and state["step_count"] == len(results) - 1
        assert SECRET not in repr(results)


def test_a_mistake_is_answered_and_a_failure_gives_no_secret_away(served, capsys):
    async def misuse():
        async with client(served) as env:
            for call, message in [
                (lambda: env.step({"text": "Hello"}), "No episode has begun"),
                (lambda: env.reset(seed=-1), "seed must be a whole number"),
                (lambda: env.reset(example=10**6), "There is no example"),
                (lambda: env.reset(prompt="Hi"), "and not prompt"),
                (lambda: env.step({"words": "Hello"}), "Invalid message"),
            ]:
                with pytest.raises(RuntimeError, match=message):
                    await call()
            first = await env.reset(example=3)
            with pytest.raises(RuntimeError, match="environment failed") as failure:
                await env.step({"text": "Break."})
            assert SECRET not in str(failure.value) and SECRET in capsys.readouterr().err
            assert (await env.reset(example=3)).observation == first.observation
            with pytest.raises(Exception, match="1009"):  # the code for a message that is too big
                await env.step({"text": "a" * 2000})

    asyncio.run(misuse())


def test_http_has_the_schema_and_the_same_limits(served):
    with httpx.Client(base_url=served, trust_env=False) as http:
        assert http.get("/schema").json()["action"]["required"] == ["text"]
        assert http.post("/reset", json={"seed": 1}).json()["observation"]["tools"]
        assert "/ws" in http.post("/step", json={"action": {"text": "Hi"}}).json()["detail"]
        assert http.post("/reset", json={"episode_id": "a" * 2000}).status_code == 413
        assert http.post("/reset", content=iter([b"{}"])).status_code == 413
        assert http.get("/health", headers={"Origin": "https://example.com"}).status_code == 403


def test_a_port_that_is_taken_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", "--env", "Guess-v0", "--port", taken.getsockname()[1])
    assert result.status == 2 and "Choose another --port" in result.error


class Model(BaseHTTPRequestHandler):
    """The expert as a chat model, which `verifiers` sends each observation as JSON."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (text,) = EXPERT.respond([json.loads(request["messages"][-1]["content"])["observation"]["messages"]])
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        answer = {"id": "a", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}
        if request.get("stream"):
            answer |= {"object": "chat.completion.chunk", "choices": [choice | {"delta": choice["message"]}]}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
        self.end_headers()
        data = json.dumps(answer)
        self.wfile.write((f"data: {data}\n\ndata: [DONE]\n\n" if request.get("stream") else data).encode())

    def log_message(self, *_):
        pass


@pytest.mark.skipif(not (shutil.which("vf-eval") and shutil.which("uv")), reason="needs verifiers and uv")
def test_an_episode_from_verifiers(served, tmp_path):
    """By default it would use its makers' sandboxes and models, and upload the result. All that is switched off."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        player = {"runtime": {"type": "subprocess"}, "harness": {"id": "null"}}
        settings = {
            "model": "m",
            "push": False,
            "client": {"base_url": f"http://127.0.0.1:{model.server_port}/v1", "api_key_var": "NO_KEY"},
            "env": {"taskset": {"id": "openenv", "base_url": served}, "player": player},
        }
        (tmp_path / "eval.toml").write_text(tomli_w.dumps(settings))
        command = "vf-eval @ eval.toml --no-push --no-rich"
        variables = os.environ | {"UV_PYTHON": sys.executable, "UV_PYTHON_DOWNLOADS": "never"}
        result = subprocess.run(command.split(), cwd=tmp_path, env=variables, capture_output=True, text=True)
        model.shutdown()
    assert result.returncode == 0, result.stderr
    (file,) = tmp_path.rglob("traces.jsonl")
    (trace,) = json.loads(file.read_text())["traces"]
    assert trace["rewards"]["openenv_reward"]["score"] == 1, result.stderr
