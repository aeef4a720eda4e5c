import json

import pytest

import dialogym
from dialogym.corpus.text import join, tokenize
from dialogym.rewards.mix import Mix

FOODS, PEOPLE = "苹果 饺子 咖啡 面条 火锅 西瓜 米饭 蛋糕".split(), "小明 老王 妈妈 同学 哥哥 老师".split()
COMMA, QUESTION = "\N{FULLWIDTH COMMA}", "\N{FULLWIDTH QUESTION MARK}"


def test_split_into_words_or_not_it_has_the_same_tokens_and_is_written_without_spaces():
    plain = f"我用iPhone{COMMA}你呢{QUESTION}"
    assert tokenize(plain) == tokenize(f"我 用 iPhone {COMMA} 你呢 {QUESTION}")
    assert join(tokenize(plain)) == plain.lower()


def test_bleu_counts_characters(resources):
    episodes = dialogym.Episodes(queries=["", ""], responses=["我 喜欢 你", "我喜欢他"], references=["我喜欢你"] * 2)
    same, near = Mix("bleu", resources)(episodes).tolist()
    assert same == pytest.approx(1)
    assert 0.6 < near < 0.8  # 3 of 4 characters, and 2 of 3 bigrams


@pytest.mark.slow
def test_a_corpus_in_gb18030_trains_retrieves_and_chats(cli, toy_config, tmp_path):
    lines = [
        f"{person}{time}想吃{food}吗{QUESTION}\t{person}很喜欢{food}。"
        for person in PEOPLE
        for food in FOODS
        for time in "今天 明天 晚上 周末 现在 中午".split()
    ]
    (tmp_path / "chat.tsv").write_bytes("\n".join(lines).encode("gb18030"))
    few = "--critic-steps 5 --critic-samples 32 --inverse-steps 2 --judge-steps 2 --steps 1 --edits 0".split()
    result = cli("cascade", "--config", toy_config, "--data", "chat.tsv", "--encoding", "gb18030", "--out", "run", *few)
    assert result.status == 0
    samples = [*map(json.loads, (tmp_path / "run/samples.jsonl").read_text(encoding="utf-8").splitlines())]
    assert all(sample["reference"][-3:] == sample["retrieved_response"][-3:] for sample in samples)
    first, second = cli("chat", "run", stdin="妈妈今天想吃火锅吗\n妈妈 今天 想 吃 火锅 吗\n").out.splitlines()
    assert first == second
    assert "很喜欢" in first
