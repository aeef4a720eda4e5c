import shutil
import tomllib

import pytest
import tomli_w

import dialogym
from dialogym.progress import Progress
from dialogym.systems.settings import parse_systems


@pytest.fixture(scope="session")
def compared(toy):
    """The settings of the shared comparison. No test needs its critic or its masker to be good."""
    return toy | {"generator_steps": 50, "pretraining_batch": 32, "masker_steps": 10, "critic_steps": 5}


@pytest.fixture(scope="session")
def comparison(compared, made_once):
    return made_once("brief-comparison", lambda path: dialogym.compare(out=path, progress=Progress(), **compared))


@pytest.fixture
def undrawn(monkeypatch):
    """For a test that looks at no plot, since drawing them is most of the time that a report takes."""
    monkeypatch.setattr("dialogym.systems.report.png", lambda figure: b"")


@pytest.fixture
def comparison_of(comparison, tmp_path):
    """A copy of the shared comparison with only some of its systems, since a report's time goes with their number."""

    def copy(*names):
        folder = shutil.copytree(comparison, tmp_path / "copy")
        kept = {"human", *(entry.name for entry in parse_systems(list(names)))}
        for file in folder.glob("systems/*.json"):
            if file.stem not in kept:
                file.unlink()
        settings = tomllib.loads((folder / "config.toml").read_text())
        (folder / "config.toml").write_text(tomli_w.dumps(settings | {"systems": list(names)}))
        return folder

    return copy
