import json
import shutil

import gymnasium
import pytest
import torch
import transformers
from gymnasium.utils.env_checker import check_env

import dialogym
from dialogym.agents.cascade import load_trained
from dialogym.corpus.text import END
from dialogym.envs.cascade_batch import CascadeBatch, play_generator
from dialogym.models.causal import CausalLm, prompt
from dialogym.models.decoding import search
from dialogym.models.hub import fetch
from dialogym.models.packing import planted
from dialogym.progress import Progress
from dialogym.runs.resources import Resources

QUERIES = ["Do you like jazz now, Ann?", "Do you like jazz now, Ann?", "Tea?", "Tea?"]
SKELETONS = ["<blank> <blank> jazz", "yes <blank>", "", "<blank> tea <blank>"]
RESPONSES = ["Yes, I love jazz!", "No.", "So tea it is, Bob.", "Yes"]


def test_packing_shares_a_prefix_and_keeps_sequences_apart():
    trees, places = planted([[[7, 8, 1], [7, 8, 2, 3], [5], [6]]])
    packed = trees.take(torch.device("cpu"))
    assert packed.ids.tolist() == [[7, 8, 1, 2, 3, 5, 6]]
    assert packed.positions.tolist() == [[0, 1, 2, 2, 3, 0, 0]]
    assert places == [(0, [0, 1, 2]), (0, [0, 1, 3, 4]), (0, [5]), (0, [6])]
    assert [row.nonzero().flatten().tolist() for row in packed.visible[0, 2:]] == [
        [0, 1, 2], [0, 1, 3], [0, 1, 3, 4], [5], [6],
    ]  # fmt: skip


def test_the_prompt():
    assert prompt("so , what ?", "<blank> <blank> tea <blank>") == "A: So, what?\nHint: _ tea _\nB:"


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_a_batch_has_the_likelihoods_of_the_models_own_forward_pass(tiny, family):
    agent = CausalLm(*fetch(getattr(tiny, family), "causal"), words=12)
    tokenizer, wanted = agent.subwords.tokenizer, []
    for query, skeleton, response in zip(QUERIES, SKELETONS, RESPONSES, strict=True):
        given = tokenizer(prompt(query, skeleton))["input_ids"]
        whole = [*tokenizer(f"{prompt(query, skeleton)} {response}")["input_ids"], tokenizer.eos_token_id]
        logits = agent.model(torch.tensor([whole])).logits[0, len(given) - 1 : -1, : len(tokenizer)]
        logits[:, sorted(set(tokenizer.all_special_ids) - {tokenizer.eos_token_id})] = -torch.inf
        wanted.append(logits.log_softmax(-1).gather(1, torch.tensor(whole[len(given) :])[:, None]).sum())
    found = agent.likelihood(agent.start_from(QUERIES, SKELETONS, 2), agent.subwords.encode(RESPONSES))
    assert torch.allclose(found, torch.stack(wanted), atol=1e-3)
    assert [*map(agent.subwords.decode, agent.subwords.encode(RESPONSES).tolist())] == RESPONSES


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_cached_beam_search_scores_as_teacher_forcing_does(tiny, family):
    agent = CausalLm(*fetch(getattr(tiny, family), "causal"), words=12)
    found = search(agent, agent.start_from(QUERIES, SKELETONS), 4, 3, 5)
    features, rows, columns = agent.follow(agent.start_from(QUERIES, SKELETONS), found.responses[:, 0])
    chances = agent.policy_logits(features, columns == 0, 1.0).log_softmax(-1)
    chosen = chances.gather(1, found.responses[rows, 0, columns][:, None]).view(4, 5)
    assert torch.allclose(chosen.mean(1), found.scores[:, 0], atol=1e-4)


def test_long_text_is_cut_to_the_context_and_a_special_tokens_name_is_text(tiny):
    agent = CausalLm(*fetch(tiny.gpt2, "causal"), words=12)
    long = "I love jazz " * 500
    assert agent.likelihood(agent.start_from([long], [long]), agent.subwords.encode([long])).isfinite()
    assert agent.subwords.end not in agent.subwords.own_ids(["a <|endoftext|> b"])[0]


@pytest.fixture(scope="module")
def tuned(run, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    shutil.copytree(tiny.gpt2, folder / "model")
    budget = {"tuning_steps": 150, "tuning_batch": 16, "tuning_rate": 0.2, "steps": 2}
    dialogym.train(run=run, out=folder / "run", generator=folder / "model", progress=Progress(), **budget)
    shutil.rmtree(folder / "model")  # the run stands alone
    return folder / "run"


@pytest.mark.slow
def test_a_tuned_model_learns_a_reward_and_loads_as_a_hugging_face_model(tuned, tmp_path, cli):
    def exclaims(episodes):
        return [float(text.endswith("!")) for text in episodes.responses]

    budget = {"steps": 30, "batch": 8, "generator_rate": 0.04, "generator_anchor": 0, "test_queries": 60}
    report = dialogym.train(exclaims, run=tuned, out=tmp_path / "out", progress=Progress(), **budget)
    assert report["after"]["reward"] > report["before"]["reward"] + 0.3
    log = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert "Tune the language model" not in {row["stage"] for row in log}
    assert next(row["generator/kl"] for row in log if "generator/kl" in row) == pytest.approx(0, abs=1e-5)

    folder = tmp_path / "out/trained/generator"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt("Do you like jazz now, Ann?", "_"), return_tensors="pt")
    assert tokenizer.decode(model.generate(**ids, max_new_tokens=16)[0], skip_special_tokens=True).endswith("!")
    assert cli("chat", tmp_path / "out", stdin="Do you like tea now, Bob?\n\n").out.count("\n") == 2
    samples = [json.loads(line) for line in (tmp_path / "out/samples.jsonl").read_text().splitlines()]
    for stage in ("before", "after"):
        replies = dialogym.load(tmp_path / "out", stage).respond([[*row["context"], row["query"]] for row in samples])
        assert replies == [row[stage] for row in samples]
    again = dialogym.train(exclaims, continue_from=tmp_path / "out", out=tmp_path / "on", steps=1, progress=Progress())
    assert again["before"]["reward"] == report["after"]["reward"]


def test_lora_trains_few_weights_and_is_merged_when_saved(retrain, tiny, tmp_path):
    retrain(generator=tiny.llama, lora_rank=2, tuning_steps=3, tuning_rate=0.05, generator_rate=0.05, patience=0)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/trained/generator").state_dict()
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/pretrained/language-model").state_dict()
    changed = {name for name in trained if not torch.equal(trained[name], tuned[name])}
    assert changed == {name for name in tuned if name.endswith("_proj.weight")}
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.linalg.matrix_rank(trained[name] - tuned[name], atol=1e-5) == 2


def test_the_environment_has_the_models_own_tokens_and_the_trainers_rewards(tuned):
    env = gymnasium.make("dialogym/Response-v0", run=tuned, reward=["critic", "bleu"], partner="greedy")
    check_env(env.unwrapped, skip_render_check=True)
    tokenizer, task = env.unwrapped.tokenizer, env.unwrapped.task
    assert env.action_space.n == len(tokenizer)
    observation, _ = env.reset(seed=0, options={"example": 3})
    query = task.batch.episodes().queries[0]
    assert query.endswith(tokenizer.decode(observation["query"], skip_special_tokens=True))

    batch = CascadeBatch(task.batch.examples, task.batch.reward, subwords=task.resources.subwords)
    batch.reset(torch.tensor([3]).numpy(), task.batch._pairs[:, 2].numpy())
    batch.mask(task.batch.keep)
    play_generator(batch, Resources.open(tuned).generator, None)
    written = batch.response[0][batch.response[0] > END]
    for action in [*batch.subwords.to_own(written).tolist(), tokenizer.eos_token_id][: batch.response_length]:
        observation, reward, ended, _, info = env.step(action)
    assert ended
    assert info["response"] == tokenizer.decode(observation["response"], skip_special_tokens=True).strip()
    assert reward == pytest.approx(float(batch.score().total))


def test_an_untuned_model_lends_its_tokens_but_cannot_be_a_partner(run, tiny):
    env = gymnasium.make("dialogym/Response-v0", run=run, generator=tiny.llama)
    assert env.action_space.n == len(transformers.AutoTokenizer.from_pretrained(tiny.llama))
    env = gymnasium.make("dialogym/SkeletonMaskOneShot-v0", run=run, generator=tiny.llama)
    env.reset()
    with pytest.raises(dialogym.DialogymError, match="must be tuned"):
        env.step(env.action_space.sample())


def test_rgrw_as_the_agent_with_the_keyword_reward(retrain, tiny, tmp_path):
    models = {"rgrw_encoder": tiny.bert, "rgrw_decoder": tiny.gpt2}
    report = retrain(generator="rgrw", reward=["keyword", "critic"], baseline="self-critical", **models)
    assert 0 <= report["after"]["reward/keyword"] <= 1
    before, after = Resources.open(tmp_path / "out").generator, load_trained(tmp_path / "out/trained")[1]
    changed = {
        name for name, weight in after.state_dict().items() if not torch.equal(weight, before.state_dict()[name])
    }
    assert {name.partition(".")[0] for name in changed} == {"attentions"}
    states = [after.start_from(["Tea?"], [skeleton]) for skeleton in ("<blank> tea", "jazz <blank>")]
    ids = after.subwords.encode(["Yes"])
    assert after.likelihood(states[0], ids) != after.likelihood(states[1], ids)


def test_mistakes_are_named_before_anything_is_stored(cli, run, tiny, tmp_path, monkeypatch):
    def error(*arguments):
        result = cli("cascade", "--run", run, "--out", "out", *arguments)
        assert result.status == 2
        assert not (tmp_path / "out").exists()
        return result.error

    rgrw = "--generator", "rgrw", "--rgrw-encoder", tiny.bert
    assert "is not a causal language model" in error("--generator", tiny.bert)
    assert "Cannot download or open the model" in error("--generator", tmp_path / "none")
    assert "is not of the GPT-2 family" in error(*rgrw, "--rgrw-decoder", tiny.llama)
    assert "blocks 0 to 2" in error(*rgrw, "--rgrw-decoder", tiny.gpt2, "--unfreeze", 3)
    assert "is not a text encoder" in error("--reward", "keyword", "--rgrw-encoder", tiny.gpt2)
    assert "--lora-rank is for" in error("--lora-rank", 2)
    monkeypatch.setitem(__import__("sys").modules, "transformers", None)
    assert 'pip install ".[transformers]"' in error("--generator", tiny.gpt2)


def test_the_race_with_trl(cli, tuned, run):
    result = cli("benchmark", "--run", tuned, "--size", "smoke", "--json")
    race = json.loads(result.out)["trl"]
    assert race["ratio"] == race["ours"] / race["trl"] > 0
    assert "needs a tuned causal model" in cli("benchmark", "--run", run, "--only", "trl").error
