"""Talk to a run, to a system of a comparison, or to any other policy, a line at a time.

A chat model remembers what was said. A cascade answers each line alone, and at a terminal it shows
the retrieved pair and the skeleton too. Through a pipe, there is one reply a line.
With a run of Negotiation-v0, you play that game.

Example: dialogym chat runs/mine"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from dialogym.agents.settings import NEGOTIATION, LearnSettings
from dialogym.corpus.sources import STDIN, Source
from dialogym.errors import DialogymError
from dialogym.experiments._command import Parser, command
from dialogym.reports.display import display
from dialogym.reports.terminal import console, episode_table, one_line
from dialogym.settings import EpisodeSettings, RunSettings


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("chat", __doc__, "device beam")
    option = parser.add_argument
    option(
        "run",
        metavar="RUN",
        nargs="?",
        help="a run's folder, a Hugging Face model, file.py:name or MODEL@URL (default: the starter weights)",
    )
    option("--stage", choices=("before", "after"), help="the agent before or after its training (default: after)")
    option("--system", metavar="NAME", help="which of a comparison's systems (default: cas)")
    parser.add_trust()
    option("--system-prompt", metavar="TEXT", help="a system message for a chat model (default: the run's)")
    option("--max-new-tokens", type=int, metavar="N", help="most tokens in its reply (default: the run's, or 64)")
    option("--temperature", type=float, metavar="X", help="above 0, it samples its replies (default: 0)")
    option("--forget", action="store_true", help="answer each line alone, with no memory of earlier ones")
    option(
        "--env", metavar="NAME", help="an environment to play yourself, such as Negotiation-v0; RUN is then the partner"
    )
    option("--seed", type=int, metavar="N", help="with --env, repeats the same games")
    parser.add_settings(RunSettings, EpisodeSettings, only=("device", "beam"))
    options = parser.options(argv)
    env, seed = options.pop("env", None), options.pop("seed", None)
    system_prompt, forgets = options.pop("system_prompt", ""), options.pop("forget", False)
    if options.get("max_new_tokens", 1) < 1 or not 0 <= options.get("temperature", 0) <= 100:
        raise DialogymError("--max-new-tokens must be 1 or more, and --temperature from 0 to 100.")
    if env := env or _game_of(options.get("run")):
        _play(env, seed, options)
        return

    talk = _Talk(_open(options), system_prompt, forgets)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        for line in _piped_lines():
            print(one_line(talk.answer(line)["response"]), flush=True)
        return
    screen = console()
    screen.print("Type a line, and press Enter. Ctrl-D ends the chat.", style="dim")
    try:
        while True:
            screen.print(episode_table(talk.answer(input("> ")), wrap=True))
    except EOFError:
        screen.print()


class _Talk:
    """Once the dialogue outgrows a model's context, its oldest exchanges are dropped."""

    def __init__(self, policy: Any, system_prompt: str, forgets: bool) -> None:
        self._policy, self._forgets, self._said = policy, forgets, list[dict[str, str]]()
        system_prompt = system_prompt or getattr(policy, "system_prompt", "")
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def answer(self, line: str) -> dict[str, str]:
        from dialogym.jobs.load import QueryPolicy
        from dialogym.models.turns import Trainable
        from dialogym.policies.policy import ask

        policy: Any = self._policy
        said = [*([] if self._forgets else self._said), {"role": "user", "content": line}]
        while isinstance(self._policy, Trainable) and not policy.fits(self._system + said):
            if len(said) == 1:
                print("That line is too long for the model's context, so it has no reply.", file=sys.stderr)
                return {"response": ""}
            del said[:2]
        if isinstance(self._policy, QueryPolicy):
            (texts,) = policy.explain([said])
        else:
            texts = {"response": ask(policy, [self._system + said])[0]}
        self._said = [*said, {"role": "assistant", "content": texts["response"]}]
        return texts


def _open(options: dict[str, Any]) -> Any:
    from dialogym.jobs.load import load, run_folder

    folder = run_folder(options.get("run"))
    with display() as progress:
        is_untrained = folder and folder.command in ("cascade", "sb3") and not folder.has("trained")
        if is_untrained and options.setdefault("stage", "before") == "before":
            origin = "those of the run that it continues" if folder and folder.has("start") else "pretrained only"
            progress.note(f"These agents are {origin}: this folder has no finished reinforcement learning.")
        return load(progress=progress, **options)


def _game_of(run: str | None) -> str | None:
    """The game that a run learned to play, if it did."""
    from dialogym.jobs.load import run_folder

    folder = run_folder(run)
    env = folder.settings(LearnSettings).env if folder and folder.command == "learn" else None
    return env if env == NEGOTIATION else None


def _play(env: str, seed: int | None, options: dict[str, Any]) -> None:
    from dialogym.envs.text import play_lines

    for text in play_lines(env, _piped_lines(), seed, partner=_open(options) if "run" in options else None):
        print(text, end="\n> " if sys.stdin.isatty() else "\n", flush=True)


def _piped_lines() -> Iterator[str]:
    return (line.rstrip("\r\n") for _, line in Source(STDIN).raw_lines())


if __name__ == "__main__":
    main()
