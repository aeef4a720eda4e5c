"""From the name that a user gives a critic, which may be that of a run, to the critic."""

from pathlib import Path

from dialogym.critics.base import Critic
from dialogym.critics.language import LANGUAGE_WEIGHTS
from dialogym.critics.store import load_critic
from dialogym.critics.strong import STRONG_WEIGHTS
from dialogym.errors import DialogymError
from dialogym.runs.folder import RunFolder

_READY = {"strong": STRONG_WEIGHTS, "lm": LANGUAGE_WEIGHTS}


def critic_part(recipe: str) -> str:
    return f"pretrained/critic-{recipe}"


def open_critic(name: str) -> Critic:
    return load_critic(critic_folder(name))


def check_judge(judge: str, critic: str = "") -> None:
    """Before long work, at whose end the judge is first needed."""
    if not judge:
        return
    opened = open_critic(judge)
    for folder in [path.parent for path in critic_folder(critic).glob("**/model.json")] if critic else []:
        if _is_same(opened, load_critic(folder)):
            raise DialogymError(
                "--judge must be a critic that is not trained against, and the run's is that one or is built on it."
            )


def _is_same(first: Critic, second: Critic) -> bool:
    weights, other = first.state_dict(), second.state_dict()
    return other.keys() == weights.keys() and all(other[name].equal(weights[name]) for name in weights)


def teaching_note(judge: Critic, critic: Critic) -> dict[str, str]:
    """A report's entry, if the critic that shaped the replies is the judge's pupil, or the judge itself."""
    role = "taught" if critic.sizes.get("teacher") == judge.origin else "is" * _is_same(judge, critic)
    note = f"This judge {role} the critic behind these replies, so it is not independent. --judge lm is."
    return {"judge_note": note} if role else {}


def critic_folder(name: str) -> Path:
    """A critic's folder, or that of the own critic of a run. A folder called `strong` is given as `./strong`."""
    if name in _READY:
        return _READY[name]
    path = Path(name).expanduser()
    if (path / "run.json").is_file():
        run = RunFolder.open(path)
        if run.command != "critic":
            return run.part(critic_part(run.settings().recipe))
        if not run.has("report.json"):
            raise DialogymError(f"The critic in {path} is unfinished. {run.how_to_resume}")
    return path
