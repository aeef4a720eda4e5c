import pytest
from hypothesis import given
from hypothesis import strategies as st

from dialogym.corpus.text import END, UNK, Vocabulary, fingerprint, jaccard, join, proxy_skeleton, split_cased, tokenize


@pytest.mark.parametrize("text", ["I'll pay $3.50... OK :)", "I ’ ll pay $ 3.50 ... ok :)", "i’ll  pay $3.50...ok :)"])
def test_spacing_case_and_apostrophes_do_not_change_the_tokens(text):
    assert tokenize(text) == ["i'll", "pay", "$", "3.50", "...", "ok", ":)"]


def test_tokens_are_joined_as_people_write():
    tokens = ["well", ",", "I", "said", '"', "no", '"', "(", "twice", ")", ".", "why", "?", "!"]
    assert join(tokens) == 'Well, I said "no" (twice). Why?!'


@given(st.text(st.characters(max_codepoint=127)))
def test_ascii_text_reads_as_it_does_beside_other_text(text):
    assert split_cased(f"é\n{text}")[1:] == split_cased(f"e\n{text}")[1:]
    assert fingerprint(f"é{text}")[1:] == fingerprint(text)


def test_fingerprint_ignores_case_and_punctuation():
    assert fingerprint("Hi , there!") == fingerprint("hi there") != fingerprint("hi here")


def test_vocabulary_keeps_the_commonest_words_in_their_usual_spelling():
    vocabulary = Vocabulary.build(map(split_cased, ["So I love Utah", "so I go to Utah", "Utah so"]), size=7)
    assert vocabulary.words[4:] == ("so", "Utah", "I")
    assert vocabulary.encode("i love UTAH") == [6, UNK, 5]
    assert vocabulary.decode([4, 6, 5, END, 0]) == "So I Utah"


def test_jaccard_is_a_similarity_of_sets():
    assert jaccard("a b b c".split(), "b c d".split()) == 2 / 4
    assert jaccard([], []) == 0


@pytest.mark.parametrize(
    ("response", "retrieved", "keep"),
    [
        ("yes , banana is my favorite", "yes , apple is my favorite", [1, 0, 0, 0, 1, 1]),
        ("red green blue", "blue red green", [0, 1, 1]),  # order counts
        ("cats chase mice", "cats chase mice chase", [1, 1, 1, 0]),  # a repeat is not kept for that alone
        ("is is is red blue", "red blue is is is", [1, 1, 0, 0, 0]),  # stop words go before the subsequence is found
        ("nothing shared", "other words", [0, 0]),
        ("anything", "", []),
    ],
)
def test_proxy_skeleton_by_hand(response, retrieved, keep):
    assert proxy_skeleton(response.split(), retrieved.split(), {",", "is"}) == keep


@given(st.lists(st.sampled_from("abcs")), st.lists(st.sampled_from("abcs")))
def test_kept_words_are_a_subsequence_of_the_response_without_stop_words(response, retrieved):
    kept = [word for word, keep in zip(retrieved, proxy_skeleton(response, retrieved, {"s"}), strict=True) if keep]
    remaining = iter(response)
    assert "s" not in kept
    assert all(word in remaining for word in kept)


@pytest.mark.parametrize(
    "text",
    [
        "Love ❤️ it 👍🏽 👍",
        "We 👨\u200d👩\u200d👧 🏳️\u200d🌈 go",
        "From 🇫🇷 🇯🇵 #️⃣",
        "نعم، شكرا لك؟",
        "¿Qué tal? “Bien” y tú",
    ],
)
def test_emoji_stay_whole_and_other_scripts_marks_stay_attached(text):
    assert join(split_cased(text)) == text


def test_the_share_of_unknown_words_leaves_punctuation_aside():
    vocabulary = Vocabulary(["so", "good", "!", ","])
    assert vocabulary.unknown_share(["So, good!", "очень хорошо, so!"]) == 2 / 5
    assert vocabulary.unknown_note(["so good"]) is None
    assert vocabulary.unknown_note(["очень хорошо, so good!"]).startswith("50% of the words")
