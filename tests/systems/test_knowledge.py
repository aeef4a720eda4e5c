"""The graph, and the three systems that read it, on a made-up task that only the graph can answer."""

import gzip
import json
import random
from types import SimpleNamespace

import pytest
import torch

import dialogym
from dialogym.corpus.text import tokenize
from dialogym.jobs.compare import open_system
from dialogym.progress import Progress
from dialogym.systems.facts import softmax_within
from dialogym.systems.knowledge import TransE, read_graph
from dialogym.systems.workshop import Batch

KNOWING = ["gends", "ccm", "conkadi"]
ASKING = {"Eats": ("What does {} eat?", "It eats {}."), "LivesIn": ("Where does {} live?", "It lives in {}.")}


def graph_of(tmp_path, text, **options):
    (tmp_path / "graph.tsv").write_text(text, encoding="utf-8")
    return read_graph(str(tmp_path / "graph.tsv"), **options)


def linked(graph, query, most=9, stop_words=()):
    return [graph.describe(fact) for fact in graph.link(tokenize(query), most, stop_words)]


def learn_task(folder):
    """Each head has a food and a home, of 40 each, and the query says which is wanted. No head is in two splits."""
    rng, triples = random.Random(0), []
    (folder / "chat").mkdir(parents=True)
    for split, heads in (("train", range(600)), ("valid", range(600, 620)), ("test", range(620, 700))):
        facts = [(name, f"beast{head}", f"{name.lower()}{rng.randrange(40)}") for head in heads for name in ASKING]
        lines = (f"{ASKING[name][0].format(head)}\t{ASKING[name][1].format(tail)}" for name, head, tail in facts)
        (folder / f"chat/{split}.tsv").write_text("\n".join(lines))
        triples += facts
    (folder / "graph.tsv").write_text("\n".join(map("\t".join, triples)))
    (folder / "stop.txt").write_text("what where does it in ? .")
    options = {"data": folder / "chat", "knowledge": folder / "graph.tsv", "stop_words": folder / "stop.txt"}
    options |= {"size": "smoke", "generator_steps": 90, "pretraining_batch": 32, "transe_steps": 100, "beam": 1}
    options |= {"judge_steps": 1, "test_queries": 4, "device": "cpu"}
    dialogym.compare(out=folder / "out", systems=[*KNOWING, "seq2seq"], progress=Progress(), **options)


@pytest.fixture(scope="module")
def task(made_once):
    folder = made_once("knowledge", learn_task)
    results = json.loads((folder / "out/results.json").read_text())
    return SimpleNamespace(path=folder / "out", results=results, graph=folder / "graph.tsv")


def accuracy(task, name):
    rows = [line.split("\t") for line in (task.path.parent / "chat/test.tsv").read_text().splitlines()]
    replies = open_system(task.path, name).respond([query for query, _ in rows])
    right = (tokenize(row[1])[-2] in tokenize(reply["response"]) for row, reply in zip(rows, replies, strict=True))
    return sum(right) / len(rows)


@pytest.mark.parametrize("name", KNOWING)
@pytest.mark.slow
def test_each_gives_the_right_entity_for_heads_that_it_never_saw(task, name):
    assert accuracy(task, name) >= 0.9
    assert task.results["systems"][name]["knowledge"]["test"]["with_useful_fact"] == 1


@pytest.mark.slow
def test_seq2seq_cannot(task):
    assert accuracy(task, "seq2seq") < 0.1


@pytest.mark.slow
def test_only_conkadis_loss_sees_the_reference(task):
    system, queries = open_system(task.path, "conkadi"), ["What does beast650 eat?"]
    batches = [Batch(queries, responses) for responses in ((), ["It eats eats1."], ["It lives in livesin2."])]
    seen = []
    system.network.response_encoder.register_forward_hook(lambda *_: seen.append(1))
    starts = [system.start(batch).hidden for batch in batches]
    system.respond(queries), system.log_likelihood(queries, batches[1].responses)
    assert not seen
    assert all(torch.equal(start, starts[0]) for start in starts)
    system.loss(batches[1])
    assert seen


@pytest.mark.parametrize("name", KNOWING)
@pytest.mark.slow
def test_the_loss_and_the_decoder_give_a_response_the_same_probability(task, name):
    system = open_system(task.path, name)
    batch = Batch(["What does beast650 eat?", "zzz?"], ["It lives in beast650.", "It eats eats1."])
    actions, gate, chances, _ = system.network._shares(system.start(batch), system.targets(batch))
    chances = (gate.exp() * chances).sum(-1).masked_fill(actions == 0, 1)
    assert chances.log().sum(-1).tolist() == pytest.approx(system.log_likelihood(*batch[:2]), rel=1e-3)


@pytest.mark.parametrize("name", KNOWING)
@pytest.mark.slow
def test_a_reply_names_its_facts_and_a_query_with_none_is_answered(task, name, cli):
    fact = next(line for line in task.graph.read_text().splitlines() if line.startswith("Eats\tbeast650\t"))
    reply = open_system(task.path, name).respond(["What does beast650 eat?"])[0]
    assert (reply["linked_words"], reply["facts"]) == ("beast650", f"beast650 Eats {fact.split()[2]}")
    result = cli("chat", task.path, "--system", name, stdin="nothing known here\n\n")
    assert (result.status, [bool(line) for line in result.out.splitlines()]) == (0, [True, True])


def test_without_a_graph_it_says_where_to_get_one(cli, tmp_path):
    result = cli("compare", "--systems", "ccm")
    assert (result.status, "--knowledge FILE" in result.error, "conceptnet" in result.error) == (2, True, True)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_comparison_keeps_its_graph_and_refuses_a_changed_one(undrawn, cli, toy_config, tmp_path):
    command = ["compare", "--config", toy_config, "--out", "out", "--knowledge", "graph.tsv", "--systems", "ir"]
    command += ["--generator-steps", 2, "--judge-steps", 1, "--transe-steps", 2, "--test-queries", 4]
    graph_of(tmp_path, "IsA\ttea\tdrink\n")
    assert cli(*command).status == 0
    graph_of(tmp_path, "IsA\ttea\tplant\n")
    assert "has changed since" in cli(*command).error
    (tmp_path / "graph.tsv").unlink()
    assert cli("compare", "--out", "out", "--systems", "gends").status == 0


def test_columns_in_another_order_need_a_header(tmp_path):
    rows = "".join(f"thing_{n}\t/r/IsA\t/c/en/ice_cream\n" for n in range(30))
    with pytest.raises(dialogym.DialogymError, match="30 relations"):
        graph_of(tmp_path, rows)
    assert linked(graph_of(tmp_path, f"head\trelation\ttail\n{rows}"), "thing 7") == ["thing 7 IsA ice cream"]


def test_conceptnets_dump_gives_the_triples_of_one_language(tmp_path):
    rows = [("IsA", "en/ice_cream/n", "en/food"), ("IsA", "fr/glace", "fr/mets"), ("Synonym", "en/cat", "fr/chat")]
    dump = "".join(f'/a/[x]\t/r/{name}\t/c/{head}\t/c/{tail}\t{{"weight": 1.0}}\n' for name, head, tail in rows)
    (tmp_path / "assertions.csv.gz").write_bytes(gzip.compress(dump.encode()))
    graph = read_graph(str(tmp_path / "assertions.csv.gz"))
    assert (graph.entities, linked(graph, "Ice cream?")) == (["ice cream", "food"], ["ice cream IsA food"])
    assert graph_of(tmp_path, dump, language="fr").entities == ["glace", "mets"]


def test_a_saved_sheet_gives_the_same_graph(tmp_path):
    clean = graph_of(tmp_path, "IsA\tcat\tpet\nHasA\tcat\ttail\n")
    assert clean.is_same(graph_of(tmp_path, "\ufeffHead\tRelation\tTail\r\nCat\tIsA\tpet\r\n\r\ncat\tHasA\ttail\t\r\n"))


@pytest.mark.parametrize("line", ["IsA\tcat", "IsA\t\tpet", "IsA cat pet", "IsA\tcat\tpet\tdog"])
def test_a_malformed_triple_is_named_by_its_line(tmp_path, line):
    with pytest.raises(dialogym.DialogymError, match=r"graph\.tsv, line 3: expected a relation"):
        graph_of(tmp_path, f"IsA\tdog\tpet\n\n{line}\n")


def test_a_querys_words_take_turns_and_stop_words_come_last(tmp_path):
    graph = graph_of(tmp_path, "HasA\tcat\tfur\nHasA\tcat\tpaw\nLikes\tdog\tbone\nIsA\ta\tletter\n")
    assert linked(graph, "a cat, a bone", 2, {"a"}) == ["cat HasA fur", "dog Likes bone"]
    assert linked(graph, "a zebra", 2, {"a"}) == ["a IsA letter"]
    fur = graph.link(["cat"], 1)[0]
    assert [graph.is_useful(fur, query, ["nice", "fur"]) for query in (["cat"], ["cat", "fur"])] == [True, False]


def test_transes_loss_by_hand():
    network = TransE(3, 1, 2)
    network.entities.weight.data = torch.tensor([[2.0, 0], [0, 3], [-1, 0]])
    network.relations.weight.data = torch.tensor([[-1.0, 0.5]])
    # The true triple misses by |(0, -0.5)|. With entity 0 as its tail too, it misses by |(-1, 0.5)|, past the margin.
    triple, tail = torch.tensor([[0, 0, 1]]), torch.tensor([False])
    assert network.loss(triple, torch.tensor([0]), tail) == 0
    assert network.loss(triple, torch.tensor([1]), tail).item() == pytest.approx(0.5)


def test_ccm_attends_within_each_graph():
    members = torch.tensor([[[1, 1, 0, 0], [0, 0, 1, 0]]]).bool()
    weights = softmax_within(torch.tensor([[[1.0, 3, 500, 7]]]).log(), members)
    assert weights.flatten().tolist() == pytest.approx([0.25, 0.75, 1, 0])
