import shutil
import tomllib

import pytest
import tomli_w

from dialogym.systems.settings import parse_systems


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
