import json
import math
import re
import shutil
import subprocess
import sys
import tomllib
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dialogym
from dialogym.corpus.text import PAD
from dialogym.jobs.compare import open_system
from dialogym.models.tokens import pad
from dialogym.progress import Progress
from dialogym.systems.report import tables
from dialogym.systems.skeleton_paper import EditGenerator, JointGenerator
from dialogym.systems.workshop import Batch

EIGHT = ["ir", "ir-rerank", "seq2seq", "mmi", "editvec", "skp", "jnt", "cas"]
SIZES = {"words": 12, "embedding_size": 4, "encoder_size": 2, "decoder_size": 5}
MINE = """
import dialogym

class Echo(dialogym.System):
    def respond(self, queries):
        return list(queries)

class Broken(dialogym.System):
    def respond(self, queries):
        return 1 / 0

class Short(dialogym.System):
    def respond(self, queries):
        return ["only one"]
"""


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def queries_of(folder):
    return [json.loads(line) for line in (folder / "queries.jsonl").read_text().splitlines()]


def test_every_system_has_its_figures_within_their_intervals(comparison):
    results = results_of(comparison)
    assert list(results["systems"]) == EIGHT
    assert list(results["several_pairs"]) == ["cas-single", "cas-multiple", "cas-critic"]
    assert list(results["skeletons"]) == ["jnt", "cas", "cas, pretrained", "rule"]
    for name, row in results["systems"].items():
        assert row["human_score"] is None
        assert (row["perplexity"] is None) == name.startswith("ir")
        for figure in ("dist1", "dist2", "dist1_without_query", "bleu2", "critic"):
            assert row["intervals"][figure][0] <= row[figure] <= row["intervals"][figure][1]
    assert results["skeletons"]["rule"]["recall"] == 1
    assert {claim["verdict"] for claim in results["claims"] if claim["basis"] == "critic"} == {"untested"}


def test_the_generative_systems_learn_from_equal_budgets(comparison):
    systems = results_of(comparison)["systems"]
    assert {systems[name]["updates"] for name in EIGHT[2:]} == {50}
    assert all(systems[name]["perplexity"] < 12 for name in EIGHT[2:])  # guessing among the words gives over 50
    log = [json.loads(line) for line in (comparison / "metrics.jsonl").read_text().splitlines()]
    last = {line["stage"]: line["step"] for line in log}
    assert (systems["skp"]["pairs"], systems["cas"]["pairs"]) == (50 * 32, 46 * 32 + 4 * 16)
    assert last["Pretrain the generator"] + last["Reinforce both agents"] == last["Train jnt"] == 50


@pytest.mark.parametrize("name", [*EIGHT, "cas-single", "cas-multiple", "cas-critic"])
def test_chat_gives_the_replies_that_were_measured(name, comparison, cli):
    openings = {place: row["query"] for place, row in enumerate(queries_of(comparison)) if not row["context"]}
    asked = "".join(query + "\n" for query in [*openings.values()][:3])
    result = cli("chat", comparison, "--system", name, "--forget", stdin=asked + "\n" + "zzz " * 500)
    stored = json.loads((comparison / f"systems/{name}.json").read_text())["replies"]
    assert result.out.splitlines()[:3] == [stored[place]["response"] for place in openings][:3]
    assert (result.status, len(result.out.splitlines())) == (0, 5)


def test_reranking_takes_the_candidate_that_best_explains_the_query(comparison):
    system = open_system(comparison, "ir-rerank")
    shop, query = system.workshop, "Do you like jazz today, Bob?"
    inverse = shop.resources.inverse
    candidates = [shop.corpus.response(pair) for pair in shop.retriever.similar(shop.words(query), 10)]
    scores = [inverse.log_likelihood(shop.ids([text]), pad([[]]), shop.ids([query])).item() for text in candidates]
    assert system.respond([query])[0]["response"] == candidates[scores.index(max(scores))] != candidates[0]


def test_the_joint_loss_adds_the_skeleton_loss_of_quadruples_alone(comparison):
    system = open_system(comparison, "jnt")
    batch = Batch(["Do you like tea?"], ["I love tea"], ["Do you like jazz?"], ["I love jazz"], [False])
    state, logits = system.network.start_from(*map(system.workshop.ids, (batch[0], batch[2], batch[3])))
    response = -system.network.likelihood(state, system.workshop.ids(batch.responses)).item()
    i, love, jazz = logits[0].sigmoid().tolist()
    skeleton = -math.log(1 - i) - 1.4 * math.log(love) - math.log(1 - jazz)
    assert system.loss(batch).item() == pytest.approx(response)
    assert system.loss(batch._replace(is_quadruple=[True])).item() == pytest.approx(response + skeleton, rel=1e-4)


def test_the_response_trains_the_joint_maskers_states():
    network = JointGenerator("gru", True, **SIZES)
    state, _ = network.start_from(pad([[4, 5]]), pad([[4, 6]]), pad([[7, 8, 9]]))
    network.likelihood(state, pad([[7, 10]])).sum().backward()
    assert network.masker.encoder.forwards[0].weight_ih_l0.grad.abs().sum() > 0


def test_editvec_knows_the_query_only_by_its_difference_from_the_retrieved_one():
    network, response = EditGenerator("gru", **SIZES), pad([[7, 10]])

    def likelihood(query, retrieved_query):
        return network.likelihood(network.start_from(pad([query]), pad([retrieved_query]), pad([[7, 8]])), response)

    assert likelihood([4, 5], [4, 6]) == likelihood([9, 5], [9, 6]) != likelihood([4, 11], [4, 6])


@pytest.mark.parametrize("name", ["seq2seq", "editvec", "skp", "jnt", "cas"])
def test_a_likelihood_does_not_depend_on_its_batch(name, comparison):
    system, queries, responses = (
        open_system(comparison, name),
        ["Tea?", "Do you like jazz now, Jo?"],
        ["No.", "So it is, Jo."],
    )
    alone = [system.log_likelihood([query], [text])[0] for query, text in zip(queries, responses, strict=True)]
    assert system.log_likelihood(queries, responses) == pytest.approx(alone, abs=1e-4)


def test_systems_are_added_without_training_again_and_a_failure_leaves_the_rest(comparison, undrawn, cli, tmp_path):
    folder = shutil.copytree(comparison, tmp_path / "moved")
    (tmp_path / "mine.py").write_text(MINE)
    result = cli("compare", "--out", folder, "--systems", "mine.py:Broken,mine.py:Short", "jnt", "mine.py:Echo")
    results = results_of(folder)
    assert (result.status, "Train" in result.err, "Traceback" in result.err) == (2, False, False)
    assert re.search(r"Broken: ZeroDivisionError.*mine.py, line 10.*Short: respond\(\) must give", result.error)
    for name, row in results_of(comparison)["systems"].items():
        assert all(results["systems"][name][key] == row[key] for key in ("critic", "dist2", "seconds_a_reply"))
    assert results["systems"]["Echo"]["dist1_without_query"] == 0
    assert cli("chat", folder, "--system", "Echo", stdin="hello\n").out == "hello\n"
    assert max(map(len, result.out.splitlines()[:-1])) <= 80


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_opens_with_the_claims_and_their_plot_and_has_no_empty_column(comparison):
    opening, _, rest = (comparison / "report.html").read_text().partition("<table")
    assert all(claim["claim"] in Page(opening).text for claim in results_of(comparison)["claims"])
    assert "img" in Page(opening).tags
    assert "dist-1" in rest and "human score" not in rest


def test_a_file_of_responses_joins_the_tables_and_its_markup_stays_text(comparison_of, cli, tmp_path):
    folder, markup = comparison_of("ir"), "<script>alert(1)</script> [red]{{ 1 }}"
    rows = queries_of(folder)
    lines = (json.dumps({"query": row["query"], "response": row["reference"]}) for row in rows)
    (tmp_path / "perfect.jsonl").write_text("\ufeff" + "\r\n".join(lines))
    (tmp_path / "odd.txt").write_text(f"{markup}\n" * (len(rows) - 1) + "\n\n\n")  # the last reply is empty
    result = cli("compare", "--out", folder, "--systems", "perfect.jsonl", r"$\x$<b>[i]=odd.txt")
    results, page = results_of(folder), Page((folder / "report.html").read_text())
    assert results["systems"]["perfect"]["bleu2"] == pytest.approx(100)
    assert results["systems"]["perfect"]["critic"] == results["human"]["critic"]
    assert markup in page.text and r"$\x$<b>[i]" in page.text and not {"script", "b"} & page.tags
    assert [source[:15] for source in page.sources] == ["data:image/png;"] * 3
    assert "<b>[i]" in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--systems", "seq2sec"], "Did you mean seq2seq. Choose from ir, ir-rerank"),
        (["--systems", "absent.jsonl"], "There is no file"),
        (["--systems", "short.txt"], "has 2 lines, but .* has 60 queries"),
        (["--systems", "short.jsonl"], "no response to a query of .*, line 1"),
        (["--systems", "cas=short.txt"], "The name cas is taken"),
        (["--systems", "json:loads"], "must be a subclass of dialogym.System"),
        (["--generator-steps", "7"], "has generator_steps = 50"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(arguments, message, comparison, cli, tmp_path):
    (tmp_path / "short.txt").write_text("a\nb\n")
    (tmp_path / "short.jsonl").write_text('{"query": "other", "response": "b"}')
    before = {file: file.read_bytes() for file in comparison.glob("*.*")}
    result = cli("compare", "--out", comparison, *arguments)
    assert result.status == 2 and re.search(message, result.error)
    assert before == {file: file.read_bytes() for file in before}


def test_a_system_is_the_same_whatever_is_trained_beside_it(comparison, compared, undrawn, tmp_path):
    brief = {"judge_steps": 1, "test_queries": 4}
    dialogym.compare(out=tmp_path / "alone", systems=["skp"], progress=Progress(), **compared | brief)
    ours, theirs = (load_file(path / "pretrained/skp/weights.safetensors") for path in (tmp_path / "alone", comparison))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert not (tmp_path / "alone/pretrained/masker").exists()


def test_multiple_joins_the_skeletons_that_single_chooses_among(comparison):
    query = ["Do you like jazz today, Bob?"]
    single, multiple = (open_system(comparison, f"cas-{way}") for way in ("single", "multiple"))
    one, joined = single.respond(query)[0]["skeleton"], multiple.respond(query)[0]["skeleton"]
    assert one in joined and len(joined.split()) > 2 * len(one.split())
    assert PAD not in single.workshop.corpus.vocabulary.ids(joined.split())


def test_a_users_subclass_trains_weights_of_its_own(comparison_of, undrawn, cli, tmp_path):
    folder = comparison_of("seq2seq")
    (tmp_path / "idle.py").write_text(
        "from dialogym.systems.skeleton_paper import Seq2Seq\n"
        "class Idle(Seq2Seq):\n    def loss(self, batch):\n        return 0 * super().loss(batch)\n"
    )
    assert cli("compare", "--out", folder, "--systems", "idle.py:Idle").status == 0
    assert cli("chat", folder, "--system", "Idle", stdin="Hi\n").status == 0  # one's own code needs no --trust-code
    systems = results_of(folder)["systems"]
    assert systems["Idle"]["perplexity"] > 5 * systems["seq2seq"]["perplexity"]
    assert tomllib.loads((folder / "config.toml").read_text())["systems"] == ["seq2seq", "idle.py:Idle"]


def test_changed_word_vectors_measure_every_system_again(comparison_of, undrawn, cli, tmp_path):
    folder, averages = comparison_of("ir", "skp"), []
    for vectors in ("yes 1 0\nno 1 0\nso 1 0\ntell 1 0", "yes 1 0\nno -1 0\nso 1 0\ntell -1 0"):
        (tmp_path / "vectors.txt").write_text(vectors)
        assert cli("compare", "--out", folder, "--word-vectors", "vectors.txt").status == 0
        averages.append(results_of(folder)["systems"]["ir"]["embedding_average"])
    assert averages[1] < 0.6 < averages[0]


def test_the_critic_that_cas_trained_against_cannot_judge(comparison, cli):
    judge = comparison / "pretrained/critic-guarded"
    assert "cas trains against this" in cli("compare", "--out", comparison, "--judge", judge).error


def test_one_query_candidate_still_gives_several_pairs(comparison):
    decoder = open_system(comparison, "cas", query_candidates=1, drafts=3).cascade.decoder
    assert len({*decoder.pairs([["Do you like tea?"]])[0]}) == 3


def test_table_1_names_the_systems_that_the_judge_puts_above_people(comparison):
    results = results_of(comparison)
    results["human"]["intervals"]["critic"] = [1.0, 1.0]
    assert "above the human" not in next(tables(results)).caption
    results["systems"]["skp"]["intervals"]["critic"] = [1.1, 1.2]
    assert "The judge rates skp above the human responses" in next(tables(results)).caption


@pytest.mark.slow
def test_a_stopped_comparison_of_the_first_release_goes_on_and_keeps_its_figures(undrawn, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "data/comparison-format-1", tmp_path / "old")
    before, after = results_of(folder), dialogym.compare(out=folder, resume=True, progress=Progress())
    assert (list(after["systems"]), after["failed"]) == (["ir", "gends", "ccm"], {})
    for name, row in before["systems"].items():
        for key in ("critic", "perplexity", "human_score", "dist2"):
            assert after["systems"][name][key] == pytest.approx(row[key], abs=1e-5)


@pytest.mark.slow
def test_the_help_lists_the_systems_without_the_slow_libraries():
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import dialogym.experiments.compare as c"
    )
    shown = subprocess.check_output([sys.executable, "-c", f"{script}; c.main(['--help'])"], text=True).split()
    assert "conkadi" in shown and not {"scipy.stats", "torch", "matplotlib"} & set(shown)
