import json
import math

import pytest
import torch

import dialogym
from dialogym.corpus.text import END, UNK, Vocabulary
from dialogym.jobs.compare import open_system
from dialogym.jobs.keywords import keyword_figures, top_words
from dialogym.models.decoding import search
from dialogym.models.hub import fetch
from dialogym.models.quantized import replacing
from dialogym.models.response_weight import ResponseWeight, bitext_loss
from dialogym.models.rgrw import Rgrw, RgrwState
from dialogym.models.tokens import pad
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix
from dialogym.systems.pointers import CopyGenerator, ExtendedVocabulary
from dialogym.systems.rgrw import EncodedQueries, SampledLoss, sampled_softmax_loss
from dialogym.systems.ts2s import TransformerGenerator

QUERIES, RESPONSES = ["Do you like jazz now, Ann?", "Tea?", ""], ["Yes, I love jazz!", "No.", "So tea it is, Bob."]


def build(encoder, decoder, **options):
    torch.manual_seed(0)
    bert = fetch(encoder, "encoder")
    weight = ResponseWeight(bert[1], len(bert[1]), 8, 8, 1, 2, 0.5)
    return Rgrw(bert, fetch(decoder, "gpt2"), weight, 12, 64, **options).unfreeze().train()


def update(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    for _ in range(2):
        optimizer.zero_grad()
        (-model.likelihood(model.start_from(QUERIES, None), model.subwords.encode(RESPONSES)).sum()).backward()
        optimizer.step()


@pytest.mark.parametrize("real", [False, True])
def test_untrained_it_is_gpt2(tiny, real):
    names = ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2") if real else (tiny.bert, tiny.gpt2)
    model = build(*names)
    actions = model.subwords.encode(RESPONSES)
    features, rows, columns = model.follow(model.start_from(QUERIES, None), actions)
    inputs = model.subwords.to_own(torch.nn.functional.pad(actions, (1, 0), value=END))
    assert torch.allclose(model.decoder.lm_head(features), model.decoder(inputs).logits[rows, columns], atol=1e-3)


@pytest.mark.parametrize("plain_attention", [True, False])
def test_cached_decoding_agrees_with_one_pass_alone_and_in_a_batch(tiny, plain_attention):
    model = build(tiny.bert, tiny.gpt2, plain_attention=plain_attention)
    update(model)
    inputs = torch.nn.functional.pad(model.subwords.encode(RESPONSES[:1] * 3), (1, 0), value=END)
    whole, _ = model.read(model.start_from(QUERIES, None), inputs)
    assert not torch.allclose(whole[0], whole[1], atol=1e-4)
    state = model.start_from(QUERIES[1:2], None)
    for place, token in enumerate(inputs[1]):
        features, state = model.read(state, token.view(1, 1))
        assert torch.allclose(features[0, 0], whole[1, place], atol=1e-4)


@pytest.mark.parametrize("unfrozen", [[], [1]])
def test_frozen_weights_stay_as_they_were(tiny, unfrozen, tmp_path):
    model = build(tiny.bert, tiny.gpt2, unfrozen=unfrozen)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    update(model)
    model.save(tmp_path)
    changed = {
        name for name, weight in Rgrw.load(tmp_path).state_dict().items() if not torch.equal(weight, before[name])
    }
    trained = ("attentions.", *(f"decoder.transformer.h.{number}." for number in unfrozen))
    assert changed == {name for name in before if name.startswith(trained)}


def test_beams_that_share_their_memories_find_what_copies_find(tiny, monkeypatch):
    model = build(tiny.bert, tiny.gpt2)
    update(model)
    shared = search(model, model.start_from(QUERIES, None), 3, 4, 10, kept=2)

    def copied(state, rows):
        return RgrwState(*(tuple(part[rows] for part in parts) for parts in (state.memories, state.masks, state.past)))

    state = model.start_from(QUERIES, None)
    assert len(state.select(torch.tensor([0, 0, 2, 2])).memories[0]) == 2
    assert state.select(torch.tensor([1, 1, 0])).masks[0].equal(state.masks[0][[1, 1, 0]])
    monkeypatch.setattr(RgrwState, "select", copied)
    wanted = search(model, state, 3, 4, 10, kept=2)
    assert shared.responses.equal(wanted.responses) and torch.allclose(shared.scores, wanted.scores, atol=1e-5)


@torch.no_grad()
def test_narrow_weights_decode_the_same_replies(tiny):
    model = build(tiny.bert, tiny.gpt2)
    with torch.enable_grad():
        update(model)
    for query in QUERIES:
        wanted = search(model, model.start_from([query], None), 1, 3, 10)
        with replacing(model.decoding_products()):
            found = search(model, model.start_from([query], None), 1, 3, 10)
        assert found.responses.equal(wanted.responses) and torch.allclose(found.scores, wanted.scores, atol=2e-3)


def test_the_shortcuts_of_training_keep_its_loss_and_gradient(tiny):
    model = build(tiny.bert, tiny.gpt2, unfrozen=[0])
    update(model)
    trained, targets = [p for p in model.parameters() if p.requires_grad], model.subwords.encode(RESPONSES)
    wanted = -model.likelihood(model.start_from(QUERIES, None), targets).sum()
    states = {}
    EncodedQueries(model, QUERIES[::-1], states, Progress())
    sampled, model.encoder.forward = SampledLoss(model, RESPONSES), None  # the encoder is not needed again
    with replacing(model.training_products()):
        found = sampled(EncodedQueries(model, QUERIES, states, Progress()).start(QUERIES), QUERIES, targets)
    exact, rough = (torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained)]) for loss in (wanted, found))
    assert found.item() == pytest.approx(wanted.item(), rel=0.01)
    assert (rough - exact).norm() < 0.05 * exact.norm()


def test_the_sampled_denominator_is_unbiased():
    torch.manual_seed(0)
    table, features, target = torch.randn(40, 3), torch.ones(1, 3), torch.tensor([7])
    chances = torch.linspace(0.2, 1.5, 40)
    sums = torch.stack([sampled_softmax_loss(table, chances, features, target, target).exp() for _ in range(400)])
    assert sums.std() > 0
    assert float(sums.mean()) == pytest.approx(1 / float(table.sum(1).softmax(0)[7]), rel=0.04)


def test_equal_pairs_stopped_in_training_ends_as_if_it_had_not_been(undrawn, toy, tiny, tmp_path):
    class Stopping(Progress):
        def log(self, step, figures):
            raise KeyboardInterrupt

    options = toy | {"rgrw_encoder": tiny.bert, "rgrw_decoder": tiny.gpt2, "systems": ["rgrw-no-rw"], "judge_steps": 1}
    options |= {"generator_steps": 8, "tuning_batch": 22, "test_queries": 4, "equal_pairs": True}
    whole = dialogym.compare(out=tmp_path / "whole", progress=Progress(), **options)["systems"]["rgrw-no-rw"]
    with pytest.raises(KeyboardInterrupt):
        dialogym.compare(out=tmp_path / "cut", progress=Stopping(), checkpoint_seconds=0, **options)
    assert list(tmp_path.glob("cut/checkpoints/train-rgrw-no-rw*/19"))
    resumed = dialogym.compare(out=tmp_path / "cut", resume=True, progress=Progress())["systems"]["rgrw-no-rw"]
    assert (whole["updates"], whole["pairs"], whole["perplexity"]) == (24, 528, resumed["perplexity"])


def test_the_second_memory_is_eq_6(tiny):
    model = build(tiny.bert, tiny.gpt2)
    ids = model.tokenizer(QUERIES[:1], return_tensors="pt")
    states, weights = model.encoder(**ids).last_hidden_state[:, :-1], model.weight(model.weight.ids(QUERIES[:1]))[0]
    assert weights[0, 0] == 0
    assert float(weights.sum()) == pytest.approx(1)
    wanted = model.attentions[1].remember(weights[..., None] * states)
    assert torch.allclose(model.start_from(QUERIES[:1], None).memories[1], wanted, atol=1e-6)


def test_eq_2_to_5_and_a_words_weight(tiny):
    tokenizer = fetch(tiny.bert, "encoder")[1]
    weight = ResponseWeight(tokenizer, len(tokenizer), 4, 4, 1, 1, 0.0).eval()
    weight.encoder.forward = lambda *_, **__: torch.eye(4)[None]  # q_0 to q_3
    weight.summary.weight.data.zero_()
    weight.summary.bias.data = torch.tensor([9, 0, 2 * math.log(2), 2 * math.log(5)])  # e = log(1, 2, 5)
    weights, query = weight(weight.ids(["teas jazz"]))  # tea ##s jazz
    assert weights[0].tolist() == pytest.approx([0, 1 / 8, 2 / 8, 5 / 8]) == query[0].tolist()
    assert weight.of_words([["teas", "jazz"]])[0].tolist() == pytest.approx([3 / 16, 5 / 8])


def test_the_bitext_loss_is_smoothed():
    scores = torch.tensor([[math.log(3), 0.0, 0.0]])
    real = -(0.95 * math.log(3 / 4) + 0.05 * math.log(1 / 4))
    assert float(bitext_loss(scores, 0.1)) == pytest.approx((real + math.log(2)) / 2)


def test_top_four_f1_by_hand():
    found = top_words(["A", "a", "b", "c", "d", "e", "f"], [9, 8, 7, -math.inf, 5, 5, 5])
    assert found == {"a", "b", "d", "e"}
    figures = keyword_figures([found, {"x"}], [["A", "b", "z"], ["y"]])
    assert [figures[name].value for name in ("precision", "recall", "f1")] == pytest.approx([40, 50, 400 / 9])


def test_keywords_trains_shows_evaluates_and_rewards(cli, tiny, toy_config, run, tmp_path):
    lines = [{"text": f"Do you like {topic} now, Ann?", "keywords": [topic]} for topic in ("jazz", "tea", "snow")]
    (tmp_path / "keys.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = "--rgrw-encoder", tiny.bert, "--weight-steps", 120, "--weight-rate", 0.005, "--pairing", "alternate"
    assert cli("keywords", "--config", toy_config, "--out", "weight", *options).status == 0
    assert (tmp_path / "weight/figure3.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads(cli("keywords", "weight", "--evaluate", "keys.jsonl", "--json").out)
    assert results["response weight alone (Eq. 4)"]["recall"] == 100
    shown = cli("keywords", "weight", "--show", "[bold]\x1b[2J jazz " * 200, "--show", "")
    assert shown.status == 0
    assert "\x1b" not in shown.out

    mix = Mix("keyword", run=run, response_weight=tmp_path / "weight")
    query = "Do you like jazz now, Ann?"
    echo, topic, filler, empty = mix(dialogym.Episodes(queries=[query] * 4, responses=[query, "Jazz", "Do you", ""]))
    assert (float(echo), float(empty)) == (pytest.approx(1), 0)
    assert topic > filler
    assert "needs a response weight" in cli("audit", "--run", run, "--reward", "keyword").error
    (tmp_path / "bad.jsonl").write_text('{"text": "a", "keywords": []}\n{"text": "a"}')
    assert 'line 2: "keywords" must be a list' in cli("keywords", "weight", "--evaluate", "bad.jsonl").error


def test_copy_can_write_a_word_that_the_vocabulary_lacks():
    lexicon = ExtendedVocabulary(Vocabulary(["hi", "I"]), ["Zed", "hi", "ice cream"])
    assert lexicon.encode(["hi", "zed", "ice", "cream", "ice"]) == [4, 6, 7, UNK]
    assert lexicon.decode([4, 6, 7]) == "Hi Zed ice cream"
    network = CopyGenerator(words=6, embedding_size=4, encoder_size=2, decoder_size=5)
    chances = network.read(network.start_from(pad([[4, 6], [5]])), pad([[END, 6], [END, 5]]))[0].exp()
    assert torch.allclose(chances.sum(-1), torch.ones(2, 2))
    assert (chances[0, :, 6] > 1e-3).all()
    assert (chances[1, :, 6] < 1e-20).all()


def test_the_transformer_sees_neither_later_words_nor_padding():
    network = TransformerGenerator(9, 8, 2, 2, 0.0).eval()
    whole = network.read(network.start(pad([[4, 5, 6], [7]])), pad([[END, 4, 5], [END, 8, 6]]))[0]
    assert torch.allclose(network.read(network.start(pad([[7]])), pad([[END, 8]]))[0][0], whole[1, :2], atol=1e-5)


def test_the_study_writes_the_papers_tables(toy, tiny, tmp_path):
    names = ["ts2s", "copy", "rgrw", "rgrw-no-eda", "rgrw-no-rw", "rgrw-high"]
    models = {"rgrw_encoder": tiny.bert, "rgrw_decoder": tiny.gpt2, "systems": names}
    brief = {"test_queries": 5, "judge_steps": 1, "weight_steps": 2, "tuning_steps": 2, "pretraining_batch": 32}
    brief |= {"generator_steps": 45, "beam": 1}
    results = dialogym.compare(out=tmp_path, study="rgrw", progress=Progress(), **toy | models | brief)
    assert (results["failed"], results["relative_to"]) == ({}, ["ts2s", "copy"])
    assert results["systems"]["ts2s"]["relative"] + results["systems"]["copy"]["relative"] == pytest.approx(2)
    assert results["systems"]["copy"]["perplexity"] < 6
    assert results["systems"]["rgrw-high"]["unfrozen_blocks"] == [2]
    assert "input embeddings" in results["word_vectors"]
    assert "The response weight adds diversity" in [claim["claim"] for claim in results["claims"]]
    page = (tmp_path / "report.html").read_text()
    assert all(f"RGRW, Table {number}" in page for number in (4, 5, 6))
    for name in ("rgrw", "copy", "ts2s"):
        assert len(open_system(tmp_path, name).respond(["", "Zzz?", "jazz " * 900])) == 3
