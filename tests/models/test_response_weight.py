"""A word's weight is computed on the subwords that training read, whatever the encoder's tokenizer."""

import numpy as np
import pytest
import torch

from dialogym.corpus.text import split_cased
from dialogym.models.hub import fetch
from dialogym.models.language import tidy
from dialogym.models.response_weight import ResponseWeight, split_words
from dialogym.models.rgrw import Rgrw

pytestmark = pytest.mark.slow
QUERY = "Orange or gold, pick one?!"


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    import transformers as hf

    folder = tmp_path_factory.mktemp("roberta")
    tokenizer = hf.RobertaTokenizer().train_new_from_iterator([QUERY, "or", "gold"] * 9, 400, show_progress=False)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    torch.manual_seed(0)
    hf.RobertaForMaskedLM(hf.RobertaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return fetch(folder, "encoder")


def test_robertas_words_have_the_weights_that_training_gave_their_tokens(roberta):
    tokenizer = roberta[1]
    weight = ResponseWeight(tokenizer, len(tokenizer), 8, 8, 1, 2, 0.0).eval()
    (trained_on,) = weight.ids([tidy(QUERY)])
    assert tokenizer.convert_ids_to_tokens(trained_on) == ["Orange", "Ġor", "Ġgold", ",", "Ġpick", "Ġone", "?!"]
    wanted = weight([trained_on])[0][0, 1:].tolist()
    words, nothing, blank = weight.of_words([split_cased(QUERY), [], [""]])
    assert words.tolist() == pytest.approx([*wanted, wanted[-1]])
    assert (nothing.tolist(), blank.tolist()) == ([], [0])


@pytest.mark.parametrize("text", ['ßo "it" (is) -- <mask> 🙂 x', "你好 world, 再见!", "gold z9 ... é"])
def test_each_word_owns_the_subwords_that_spell_it(roberta, text):
    tokenizer, words = roberta[1], split_cased(text)
    (split,) = split_words(tokenizer, [words])
    spelled = [tokenizer.decode(np.array(split.ids)[split.places[split.owners == n]]) for n in range(len(words))]
    assert [word.strip().casefold() for word in spelled] == [word.casefold() for word in words]


def test_the_encoders_attention_is_read_on_the_same_tokens(roberta, tiny):
    model, seen = Rgrw(roberta, fetch(tiny.gpt2, "gpt2"), None, 12, 64), []
    hook = model.encoder.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].tolist()))
    model.start_from([QUERY], None)
    attention = model.encoder_attention(split_cased(QUERY))
    hook.remove()
    assert seen[0] == seen[1]
    assert attention[:-1].sum() == pytest.approx(1)
