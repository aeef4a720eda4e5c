import math

import numpy as np
import pytest
import torch

from dialogym import DialogymError, Episodes
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_generator, play_masker
from dialogym.rewards import registry
from dialogym.rewards.mix import Mix, parse_terms
from dialogym.rewards.trl import from_trl, to_trl
from dialogym.runs.resources import Resources

QUERY, REFERENCE = "Do you like tea today, Ann?", "Yes, I love tea now!"


def score(resources, name, *responses, **fields):
    given = {"references": REFERENCE, "skeletons": "<blank> tea", "retrieved_responses": "no tea"} | fields
    columns = {field: [text] * len(responses) for field, text in given.items()}
    mix = Mix(name, resources)
    return mix(mix.episodes(queries=[QUERY] * len(responses), responses=responses, **columns)).tolist()


@pytest.mark.parametrize(
    ("name", "response", "wanted"),
    [
        ("bleu", "yes, i love TEA now!", 1),
        ("bleu", "Yes, I love rain now!", math.sqrt(6 / 7 * 4 / 6)),
        ("chrf", "yes, i love TEA now!", 1),
        ("chrf", "zzz", 0),
        ("embedding", REFERENCE, 1),
        ("length", "one two three", 3 / 24),
        ("length", "word " * 99, 1),
        ("repetition", "all words differ", 0),
        ("repetition", "a b a b", -(2 / 4 + 1 / 3) / 2),
        ("copy", QUERY, -1),
        ("copy", "no tea", -1),
        ("copy", "you really like rain", -2 / 4),
        ("copy", "nothing shared", 0),
    ],
)
def test_values_by_hand(resources, name, response, wanted):
    assert score(resources, name, response) == pytest.approx([wanted], abs=1e-6)


def test_skeleton_f1_by_hand(resources):
    def f1(skeleton, retrieved):
        return score(resources, "skeleton_f1", "", skeletons=skeleton, retrieved_responses=retrieved)[0]

    assert f1("yes <blank> rain <blank>", "yes love rain tea") == 2 * 1 / (2 + 3)
    assert f1("<blank> <blank>", "no rain") == 1


@pytest.mark.parametrize(
    ("name", "better", "worse"),
    [
        ("critic", REFERENCE, QUERY),
        ("match", REFERENCE, "Yes, I love rain now!"),
        ("embedding", "I love tea", "Tell Bob"),
        ("fluency", REFERENCE, "love! now Yes tea I,"),
        ("fluency", "love! now Yes tea I,", "zxq qwv plk rrt fgh jkl"),
        ("novelty", "Ivy poems", ", ."),
        ("novelty", "Ivy poems", "poems poems"),
    ],
)
def test_learned_rewards_point_the_right_way(resources, name, better, worse):
    high, low = score(resources, name, better, worse)
    assert high > low


def test_mmi_is_the_inverse_models_likelihood_of_the_query(resources):
    response, query = (torch.tensor([resources.vocabulary.encode(text)]) for text in (REFERENCE, QUERY))
    wanted = resources.inverse.log_likelihood(response, torch.zeros(1, 1, dtype=torch.long), query) / 9
    assert score(resources, "mmi", REFERENCE) == pytest.approx(wanted.tolist())


SELF_CONTAINED = [name for name in registry.BUILT_IN if name != "keyword"]  # test_rgrw.py has that one


@pytest.mark.parametrize("name", SELF_CONTAINED)
def test_any_response_gets_a_finite_score_that_ignores_its_batch(resources, name):
    responses = ["", "  ", "tea " * 20000, "zzz 你好 \x1b[31m", REFERENCE]
    together = score(resources, name, *responses)
    assert together == pytest.approx([score(resources, name, response)[0] for response in responses], abs=1e-4)
    assert np.isfinite(together).all()


def played(resources, reward, repeats=1):
    batch = CascadeBatch(Examples.of(resources.corpus, resources.neighbours, "test"), Mix(reward, resources))
    batch.reset(np.arange(6), batch.examples.random_pairs(np.arange(6), np.linspace(0, 0.99, 6)), repeats)
    play_masker(batch, resources.masker, None)
    play_generator(batch, resources.generator, None)
    return batch


def test_ids_and_text_give_the_same_rewards(resources):
    batch = played(resources, SELF_CONTAINED)
    episodes = batch.episodes()
    fields = "contexts queries responses references random_responses skeletons retrieved_responses".split()
    as_text = Episodes(**{field: getattr(episodes, field) for field in fields})
    torch.testing.assert_close(batch.score(as_text).terms, batch.score(episodes).terms, atol=1e-4, rtol=0)


def test_a_querys_samples_share_a_random_response_that_is_not_its_own(resources):
    episodes = played(resources, "length", repeats=2).episodes()
    assert episodes.random_responses[::2] == episodes.random_responses[1::2]
    assert all(random != own for random, own in zip(episodes.random_responses, episodes.references, strict=True))
    ids, lengths, tokenizer = episodes.tokens("queries")
    assert ids[0, : lengths[0]].tolist() == tokenizer.encode(episodes.queries[0])


def test_fields_are_made_only_when_asked_for():
    episodes = Episodes(responses=["a"], queries=lambda: 1 / 0)
    assert Mix(lambda episodes: [len(episodes.responses)])(episodes).tolist() == [1]


def ones(episodes):
    return [1] * len(episodes)


@pytest.mark.parametrize(
    "spec", [["length=2", (ones, -0.5), "repetition=0"], {"length": 2, ones: -0.5, "repetition": 0}]
)
def test_terms_are_weighted_and_weight_zero_only_watches(resources, spec):
    total, terms = Mix(spec, resources).score(Episodes(responses=["a a " * 6]))
    assert total.tolist() == [2 * 0.5 - 0.5]
    assert list(terms) == ["length", "ones", "repetition"]
    assert terms["repetition"] < -0.9


def test_only_a_reward_that_needs_a_run_opens_one(run, monkeypatch):
    opened, real = [], Resources.open
    monkeypatch.setattr(Resources, "open", lambda **options: opened.append(options) or real(run))
    said = [[{"role": "user", "content": QUERY}, {"role": "assistant", "content": "I love tea"}]]
    mix = Mix([ones, "length", "copy=0", "length(target=3)"], "cpu", length_target=6)
    assert (mix(mix.episodes(said)).tolist(), opened) == ([1 + 3 / 6 + 3 / 3], [])

    episodes = mix.episodes(said)
    assert episodes.tokens("responses").ids.tolist() == [real(run).vocabulary.encode("I love tea")]
    assert episodes.random_responses == mix.episodes(said * 2).random_responses[:1]
    assert len(opened) == 1


@pytest.mark.parametrize(
    ("options", "message"), [({"lenght_target": 3}, "Did you mean length_target"), ({"run": "absent"}, "absent")]
)
def test_a_wrong_option_is_refused_though_no_term_reads_it(options, message):
    with pytest.raises(DialogymError, match=message):
        Mix(ones, **options)


def test_the_reward_score_is_the_environments_own():
    mix = Mix("score=2")
    assert mix(Episodes(responses=["a", "b"], extras={"score": [1.5, 0]})).tolist() == [3, 0]
    with pytest.raises(DialogymError, match=r"score that an environment gives.*have none"):
        mix(Episodes(responses=["a"]))


def test_terms_of_one_name_stay_apart():
    assert Mix([lambda _: [1], lambda _: [2]])(Episodes(responses=["a"])).tolist() == [3]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"raised ZeroDivisionError.*mine\.py, line 2, in reward"),
        ("return [1, float('nan')]", "returned NaN for the response 'b'"),
        ("return [1, float('inf')]", "returned inf"),
        ("return [1]", "returned 1 numbers.*each of the 2 episodes"),
        ("return 1.0", "a single number"),
        ("return [[1], [2]]", r"shape \(2, 1\)"),
        ("return ['1', '2']", "returned \\['1', '2'\\]"),
        ("pass", "returned None"),
        ("return episodes.references", "needs a reference"),
    ],
)
def test_a_faulty_reward_is_named(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(f"def reward(episodes):\n    {body}\n")
    with pytest.raises(DialogymError, match=rf"mine\.py:reward .*{message}"):
        Mix(f"{tmp_path}/mine.py:reward")(Episodes(responses=["a", "b"]))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("blue", "no reward called 'blue'. Did you mean bleu"),
        ("bleu=much", "weight of the reward bleu"),
        ("bleu=nan", "weight of the reward bleu"),
        ("absent.py:reward", "No such file"),
        ("absent_module:reward", "No module named"),
        ("math:tau", "has no reward called 'tau'"),
        ([], "empty"),
        (3, "a name or a callable"),
    ],
)
def test_a_bad_name_says_why(spec, message):
    with pytest.raises(DialogymError, match=message):
        parse_terms(spec)


def test_a_package_adds_a_reward_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "polite_package.py").write_text(
        "def thanks(episodes):\n    return ['thank' in r for r in episodes.responses]"
    )
    (tmp_path / "polite-1.dist-info").mkdir()
    (tmp_path / "polite-1.dist-info/METADATA").write_text("Name: polite\nVersion: 1\n")
    (tmp_path / "polite-1.dist-info/entry_points.txt").write_text(
        "[dialogym.rewards]\npolite = polite_package:thanks\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert Mix("polite=2")(Episodes(responses=["thank you", "no"])).tolist() == [2, 0]
    assert "polite" in registry.known_rewards()


def test_a_reward_serves_trl(resources, run):
    reward_func = to_trl(["match", "bleu"], run=run)
    wanted = pytest.approx(score(resources, ["match", "bleu"], "I love tea"), abs=1e-5)
    shared = {"reference": [REFERENCE], "completion_ids": [[1]], "trainer_state": None}
    assert reward_func(prompts=[QUERY], completions=["I love tea"], **shared) == wanted
    prompt = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": QUERY}]
    assert (
        reward_func(prompts=[prompt], completions=[[{"role": "assistant", "content": "I love tea"}]], **shared)
        == wanted
    )
    assert reward_func.__name__ == "match+bleu"


def test_a_trl_function_serves_as_a_reward(resources):
    def tokens(completion_ids, **_):
        return [len(ids) or None for ids in completion_ids]

    def roles(prompts, completions, **_):
        assert [message["role"] for message in prompts[0] + completions[0]] == ["assistant", "user", "assistant"]
        return [len(completion[0]["content"]) for completion in completions]

    mix = Mix([from_trl(tokens), from_trl(roles, conversational=True)], resources)
    total, terms = mix.score(
        mix.episodes(queries=["hi", "hi"], responses=["I love tea", ""], contexts=[["before"], []])
    )
    assert (total.tolist(), terms["roles"].tolist(), terms["tokens"].isnan().tolist()) == ([13, 0], [10, 0], [0, 1])
