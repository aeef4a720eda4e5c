"""The manual's commands and code, run as they are printed, on the starter weights with short budgets."""

import os
import pkgutil
import re
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import gymnasium
import pytest

import dialogym
from dialogym import experiments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
ENVIRONMENTS = [
    f"docs/environments/{page.name}"
    for page in PAGES
    if page.parent.name == "environments" and "```python" in page.read_text()
]
SHORT = "--steps 2 --test-queries 20 --check-queries 10"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    page = ROOT / "docs/tutorial.md"
    (tmp_path / "curious.py").write_text(blocks(page, "python")[0])
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = []
    for line in "".join(blocks(page, "sh")).splitlines():
        line += f" {SHORT}" if line.startswith(("dialogym cascade", "dialogym sweep")) else ""
        result = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        printed.append(result.stdout)
    score, alone, mixed, trained, assessed, reply, _ = printed
    assert score == "1\n"
    assert "Do not train on this reward alone" in alone
    assert not any(result in mixed for result in ("blind", "fooled"))
    assert all(term in trained for term in ("curious", "copy"))
    assert "mmi" in assessed
    assert len(reply.splitlines()) == 1
    assert (tmp_path / "runs/curious-sweep/curves.png").exists()


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/environments.md",
        "docs/rewards.md",
        "docs/learn.md",
        "docs/tasks.md",
        *ENVIRONMENTS,
    ],
)
@pytest.mark.slow
def test_the_python_examples_run(page):
    names = {}
    for code in blocks(ROOT / page, "python"):
        exec(code, names)
    assert {"env", "reward", "policy"} & names.keys()


def test_the_scenario_of_the_manual_pays_for_the_city_that_it_told():
    (code,) = (block for block in blocks(ROOT / "docs/learn.md", "python") if "class Trip" in block)
    exec(code, names := {})
    dialogym.register("manual/Trip-v0", names["Trip"])
    env = gymnasium.make(gymnasium.registry.pop("manual/Trip-v0"))
    for more, reward in [("", 1), (" Or Rome, or Lima.", 0)]:
        env.reset()
        assert env.step(env.step("Where to?")[0] + more)[1] == reward


def test_the_travel_agents_conversation(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (code,) = (block for block in blocks(ROOT / "docs/learn.md", "python") if "def booked" in block)
    Path("travel.py").write_text(code)
    runpy.run_path("travel.py", run_name="__main__")
    Path("travel.jsonl").write_text(capsys.readouterr().out)
    names = {"prompts": "travel.jsonl", "reward": "travel.py:booked", "partner": "travel.py:customer"}
    env = gymnasium.make("dialogym:dialogym/Chat-v0", turns=2, **names)
    for more, reward in [("", 1), (" Or Rome, or Lima.", 0)]:
        env.reset()
        assert env.step(env.step("Where to?")[0] + more)[1] == reward


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"]\((?!http)(.*?)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_generated_tables_are_those_of_the_code():
    rewritten = runpy.run_path(str(ROOT / "docs/tables.py"))["rewritten"]
    stale = [page.name for page in PAGES if rewritten(page.read_text()) != page.read_text()]
    assert not stale, "Run python docs/tables.py"
    assert "`--steps`" in rewritten("<!-- generated: flags -->\n<!-- end -->")


def test_every_flag_in_the_manual_exists():
    commands = (module.name for module in pkgutil.iter_modules(experiments.__path__) if module.name[0] != "_")
    flags_of = runpy.run_path(str(ROOT / "docs/tables.py"))["flags_of"]
    known = {flag for command in commands for flag in flags_of(command)}
    others = {"--help", "--help-all", "--rehearse", "--nproc-per-node"}  # the last two are make gpu's and torchrun's
    named = {flag for page in PAGES for flag in re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", page.read_text())}
    assert (
        sorted(flag for flag in named - others if flag not in known and flag.replace("no-", "", 1) not in known) == []
    )


def public_names():
    rows = re.findall(r"^\| `(dialogym[\w.]*)` \| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    return [(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)]


def test_every_name_on_the_api_page_exists():
    assert len(public_names()) > 10
    for module, name in public_names():
        assert hasattr(import_module(module), name), f"{module}.{name}"


def test_the_api_page_lists_every_name_that_the_manual_teaches():
    listed = {path for module, name in public_names() for path in (module, f"{module}.{name}")}
    pages = [page for page in [*PAGES, *ROOT.glob("examples/*.py")] if page.name not in ("api.md", "CHANGELOG.md")]
    text = "\n".join(page.read_text() for page in pages)
    imports = re.findall(r"from (dialogym[\w.]*) import (\w+(?:, \w+)*)", text)
    taught = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    taught |= set(re.findall(r"(?<![\"/])(?<!from )\bdialogym(?:\.\w+)+", text))  # an entry point's group is in quotes
    assert {*dialogym.__all__} <= {name for _, name in public_names()}
    assert sorted(taught - listed) == []
