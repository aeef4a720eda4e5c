"""A corpus that comes as ready quadruples."""

import pytest

from dialogym.corpus.corpus import SPLITS, Corpus
from dialogym.corpus.prepare import build_corpus
from dialogym.corpus.readers import read_conversations
from dialogym.corpus.retrieval import find_neighbours
from dialogym.settings import Settings

ROWS = [(f"问 q{n // 2}", f"答 r{n}", f"问 q{(n + k) // 2}", f"答 r{n + k}") for n in range(300) for k in (7, 500)]


@pytest.mark.parametrize("header", ["", "Query\tResponse\tRetrieved_Query\tRetrieved_Response\n"])
def test_they_are_kept_as_given_and_split_by_query(header, tmp_path):
    lines = ["\t".join(row) for row in [*ROWS, (*ROWS[0][:3], "")]]
    (tmp_path / "data.tsv").write_text(header + "\n".join(lines), encoding="utf-8")
    build_corpus(read_conversations(Settings(data=[str(tmp_path / "data.tsv")])), Settings()).save(tmp_path)
    corpus = Corpus.load(tmp_path)
    queries = [{corpus.query(pair) for pair in corpus.split(split)} for split in SPLITS]
    assert sum(map(len, queries)) == len(set.union(*queries)) == 150

    held_out = {corpus.response(pair) for split in SPLITS[1:] for pair in corpus.split(split)}
    rows = find_neighbours(corpus, Settings()).by_response.tolist()
    found = [tuple(text(pair) for pair in row for text in (corpus.query, corpus.response)) for row in rows]
    assert found == [row for row in ROWS if row[3] not in held_out]
    assert corpus.counts["quadruples_left_out"] == len(lines) - len(found) > 1


def test_conversations_of_several_lengths_are_no_quadruples(tmp_path):
    (tmp_path / "data.tsv").write_text("a\tb\tc\td\ne\tf\n")
    conversations = read_conversations(Settings(data=[str(tmp_path)]))
    assert [conversation.turns for conversation in conversations] == [list("abcd"), list("ef")]
