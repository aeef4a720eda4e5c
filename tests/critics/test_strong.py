import json
import math

import huggingface_hub
import pytest
import torch

from dialogym.critics.language import LanguageCritic
from dialogym.critics.store import load_critic
from dialogym.critics.strong import STRONG_WEIGHTS, PackedEncoder, StrongCritic, T5Reader, one_style, ridge, script
from dialogym.errors import DialogymError
from dialogym.jobs.starter import MODEL, make_strong
from dialogym.models.hub import fetch
from dialogym.models.quantized import Int8Linear
from dialogym.progress import Progress
from dialogym.runs.critics import open_critic

DIALOGUES = [["Do you like tea now, Bob?"], ["Do you like rain now, Jo?", "Yes, I love rain today!"], [""]]
CANDIDATES = [["Yes, I love tea!", ""], ["So rain it is, Jo.", "tea " * 3000], ["No.", "你好"]]


@pytest.mark.parametrize(
    "text",
    ["i do n't know , i 'm sorry .", "I don ’ t know,I ’ m sorry", "i dont know, im sorry.", "I DO NT KNOW, I M SORRY"],
)
def test_every_corpus_is_read_in_one_style(text):
    assert one_style(text) == "I don't know, I'm sorry."


def test_a_transcript_keeps_the_end_of_the_dialogue():
    assert script(["a", "b", "c", "d"]) == "A: b B: c A: d"
    assert script(["early", "x " * 50 + "y"]) == f"A: {'x ' * 39}y"


@pytest.fixture(scope="module")
def flan(tiny, tmp_path_factory):
    """The folder of a tiny random model of Flan-T5's kind."""
    import transformers as hf

    folder, tokenizer = tmp_path_factory.mktemp("flan"), hf.AutoTokenizer.from_pretrained(tiny.llama)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_heads": 2, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    hf.T5ForConditionalGeneration(hf.T5Config(**sizes, feed_forward_proj="gated-gelu")).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0.002), (torch.bfloat16, 0.02), (torch.int8, 0.05)])
def test_packed_states_are_the_models_own(flan, dtype, error):
    model, texts = fetch(flan, "t5", "ForTextEncoding")[0], [[5, 6, 7], [*range(10, 50)], [9]]
    *_, packed = PackedEncoder(model, dtype).states(texts)
    alone = torch.cat([model(torch.tensor([text])).last_hidden_state[0] for text in texts])
    assert (packed - alone).norm() < error * alone.norm()


def test_more_texts_take_no_more_calls_of_the_device(flan):
    encoder, calls = PackedEncoder(fetch(flan, "t5", "ForTextEncoding")[0].to("meta"), torch.bfloat16), []
    for count in (2, 30):
        with torch.profiler.profile() as profile:
            *_, last = encoder.states([[5] * (1 + n) for n in range(count)])
        calls.append(sum(event.cpu_parent is None for event in profile.events()))
    assert (len(last), calls[0]) == (sum(range(31)), calls[1])


def test_a_large_row_does_not_blur_a_small_one_in_8_bits():
    generator = torch.Generator().manual_seed(0)
    weight, rows = torch.randn(16, 64, generator=generator), torch.randn(2, 64, generator=generator)
    rows[0] *= 1e4
    assert (Int8Linear(weight)(rows)[1] - weight @ rows[1]).norm() < 0.03 * (weight @ rows[1]).norm()


def test_what_the_model_cannot_read_is_counted(flan):
    reader = T5Reader(*fetch(flan, "t5", "ForTextEncoding"))
    assert [*map(reader.unreadable, ["I love tea.", "tea 你", "你好"])] == [0, 0.25, 1]
    assert reader.unreadable("tea " * 3000) > 0.9


def test_news_is_the_rarity_of_the_words_that_the_dialogue_lacks(flan, monkeypatch):
    reader = T5Reader(*fetch(flan, "t5", "ForTextEncoding"))
    monkeypatch.setattr(reader, "_encode", {"tea": [600], "jazz": [5, 1200], "and": [8]}.get)
    assert reader.news(["Tea?"], "Tea and jazz, jazz!") == pytest.approx(math.log1p(math.log(4)))
    assert reader.news(["So?"], "Tea and jazz") == pytest.approx(math.log1p(math.log(2) + math.log(4)))


def test_news_is_paid_only_as_far_as_the_reply_fits(flan, monkeypatch):
    critic, scores = StrongCritic(flan, news=0.5).requires_grad_(False), []
    monkeypatch.setattr(T5Reader, "news", lambda *_: 2.0)
    critic.probe.weight.zero_()
    for fit in (-10, 0, 10):
        critic.probe.bias.fill_(fit)
        scores.append(critic.score([["Do you like tea?"]], [["Yes."]]).item())
    assert scores == pytest.approx([-10, 0.5, 11], abs=1e-4)


def test_the_language_models_judge_reads_the_models_own_chances(tiny):
    critic, (model, tokenizer) = LanguageCritic(tiny.gpt2), fetch(tiny.gpt2, "causal")
    found = critic.measures([(("So tea?",), "No."), (("Do you like tea now?",), "Yes, I love tea!")])
    for column, opening in enumerate(("A: So tea? B:", "B:")):
        before, own = tokenizer(opening).input_ids, tokenizer(" No.").input_ids
        loss = model(torch.tensor([before + own]), labels=torch.tensor([[-100] * len(before) + own])).loss
        assert found[0, column].item() == pytest.approx(-loss.item(), abs=1e-4)


def test_another_kind_of_model_is_refused(tiny):
    with pytest.raises(DialogymError, match="Flan-T5"):
        StrongCritic(tiny.bert)


def test_ridge_finds_weights_in_the_inputs_own_units():
    inputs = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 100]) + 7
    weights = torch.tensor([2, -0.03])
    torch.testing.assert_close(ridge(inputs, inputs @ weights + 5, 1e-6), weights, atol=1e-4, rtol=0)


def test_one_command_makes_a_strong_critic_from_contures_rows_alone(flan, run, tmp_path):
    rows = [{"query": DIALOGUES[0][0], "response": f"Yes, I love {'tea ' * n}", "score": -n} for n in range(6)]
    file, options = tmp_path / "ratings.jsonl", {"run": run, "model": flan, "pairs": 30}
    file.write_text("\n".join(json.dumps(row | {"corpus": "other"}) for row in rows))
    with pytest.raises(DialogymError, match="conture"):
        make_strong(tmp_path / "c", str(file), Progress(), **options)
    file.write_text("\n".join(json.dumps(row | {"corpus": "conture"}) for row in rows))
    make_strong(tmp_path / "c", str(file), Progress(), **options)
    critic = load_critic(tmp_path / "c")
    together = critic.score(DIALOGUES, CANDIDATES)
    torch.testing.assert_close(together, critic.score(DIALOGUES, CANDIDATES, chunk=1), atol=1e-2, rtol=0)
    replies = [one_style(row["response"]) for row in rows]
    probed = critic.probe(critic.reader.views([([one_style(rows[0]["query"])], reply) for reply in replies]))
    assert (probed.mean().item(), probed.std().item()) == pytest.approx((0, 1), abs=1e-3)
    assert probed[:3].sum() > probed[3:].sum()
    assert not torch.allclose(together[1], critic.score([DIALOGUES[1][1:]], CANDIDATES[1:2])[0])


def test_the_shipped_weights_are_small():
    assert sum(path.stat().st_size for path in STRONG_WEIGHTS.iterdir()) < 1e5


@pytest.mark.slow
def test_the_shipped_critic_prefers_sense_whatever_the_spelling():
    if not isinstance(huggingface_hub.try_to_load_from_cache(MODEL, "model.safetensors"), str):
        pytest.skip(f"{MODEL} takes 3 GB, and has not been downloaded")
    critic, turns = open_critic("strong"), ["My laptop broke today.", "Oh no, what will you do?"]
    good = ["I'm going to buy a new one tomorrow.", "i 'm going to buy a new one tomorrow"]
    bad = ["I would love to be a macbook pro.", "Oh no, what will you do?", "Penguins live in Antarctica.", "", "你好"]
    scores = critic.score([turns], [good + bad])[0]
    assert scores[0] == scores[1] > scores[2:].max()
    assert critic.score([turns[1:]], [good])[0, 0] < scores[0]
