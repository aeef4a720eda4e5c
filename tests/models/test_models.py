import itertools
import json

import pytest
import torch

from dialogym.corpus.text import BLANK, END
from dialogym.errors import DialogymError
from dialogym.models.cascade import Generator, Masker
from dialogym.models.decoding import draw, sample, search
from dialogym.models.lstm_steps import Stepper, for_decoding
from dialogym.models.network import BiEncoder
from dialogym.models.tokens import apply_mask, pad, with_end

QUERIES = [[4, 5, 6, 4], [7], []]
OTHERS = [[5, 7], [], [4, 4, 6, 5, 7]]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_skeletons_and_actions():
    ids = torch.tensor([[5, 6, 0], [7, 8, 9]])
    assert apply_mask(ids, torch.tensor([[1, 0, 0], [0, 0, 1]]).bool()).tolist() == [[5, BLANK, 0], [BLANK, BLANK, 9]]
    assert with_end(ids).tolist() == [[5, 6, END], [7, 8, 9]]


@pytest.mark.parametrize(("cell", "kind"), [("lstm", torch.nn.LSTM), ("gru", torch.nn.GRU)])
def test_the_two_way_encoder_and_its_gradients_equal_torchs_on_unpadded_rows(cell, kind):
    ours, theirs = BiEncoder(3, 4, layers=2, cell=cell), kind(3, 4, 2, batch_first=True, bidirectional=True)
    twins = {}
    for layer in range(2):
        for suffix, network in (("", ours.forwards[layer]), ("_reverse", ours.backwards[layer])):
            for name, weight in network.named_parameters():
                twins[weight] = getattr(theirs, f"{name[:-1]}{layer}{suffix}")
                twins[weight].data.copy_(weight)
    inputs, slopes = torch.randn(2, 5, 3, requires_grad=True), torch.randn(3, 8)
    states, final = ours(inputs, torch.tensor([3, 0]))
    wanted = theirs(inputs[:1, :3])[0][0]
    torch.testing.assert_close(states[0, :3], wanted)
    torch.testing.assert_close(final, torch.stack([torch.cat([wanted[-1, :4], wanted[0, 4:]]), torch.zeros(8)]))
    torch.testing.assert_close(
        torch.autograd.grad(states[0, :3], [*twins], slopes), torch.autograd.grad(wanted, [*twins.values()], slopes)
    )


def test_the_edit_vector_follows_equations_1_and_2():
    masker, state = Masker(9, 4, 3), torch.randn(1, 6)
    words, bag = masker.embedding.weight[[4, 6]], masker.insertions  # 4 occurs twice, and 5 is in both queries
    joined = torch.cat([words, state.expand(2, -1)], 1)
    weights = (torch.tanh(joined @ torch.cat([bag.word.weight, bag.state.weight], 1).T) @ bag.score.weight[0]).softmax(
        0
    )
    edit = masker.edit_vector(pad([[4, 5, 6, 4]]), pad([[5]]), state)[0]
    torch.testing.assert_close(edit, torch.cat([weights @ words, torch.zeros(4)]))


def test_the_generator_follows_equations_5_and_6():
    generator = Generator(9, 4, 3, 5)
    state = generator.start(pad([[4, 5]]), pad([[6, BLANK, 7]]))
    mixed, after = generator.read(state, torch.tensor([[END]]))
    s, (w_q, w_t) = after.hidden[0, 0], generator.keys.weight.chunk(2)
    c, c_skeleton = ((m @ w @ s).softmax(0) @ m for m, w in ((state.query[0], w_q), (state.skeleton[0], w_t)))
    gate = torch.sigmoid(generator.gate(torch.cat([s, c, c_skeleton])))
    torch.testing.assert_close(mixed[0, 0], generator.fuse(torch.cat([s, c])) * gate + c_skeleton * (1 - gate))


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_the_masker_is_the_same_alone_and_in_a_batch(cell):
    masker, responses = Masker(9, 4, 3, cell), [[4, 8], [6, 7, 5], []]
    together = masker(pad(QUERIES), pad(OTHERS), pad(responses))
    for row, texts in enumerate(zip(QUERIES, OTHERS, responses, strict=True)):
        alone = masker(*(pad([text]) for text in texts))[0]
        torch.testing.assert_close(together[row, : len(alone)], alone)


@pytest.mark.parametrize("sizes", [(6, 3, 5, 1), (4, 3, 5, 2)])
def test_likelihood_is_the_same_alone_and_in_a_batch(sizes):
    generator, responses = Generator(9, *sizes), [[4], [6, 7, 5, 8], []]
    together = generator.log_likelihood(pad(QUERIES), pad(OTHERS), pad(responses))
    alone = [
        generator.log_likelihood(*(pad([t]) for t in texts)) for texts in zip(QUERIES, OTHERS, responses, strict=True)
    ]
    torch.testing.assert_close(together, torch.cat(alone))
    assert together[2] < 0  # even an empty response has its end token


def test_sampling_inverts_the_distribution_and_never_takes_a_banned_token():
    logits = torch.tensor([0.0, 0.25, 0.0, 0.75, 0.0]).log().expand(5, -1)
    assert sample(logits, torch.tensor([0.0, 0.24, 0.26, 0.9, 1 - 2**-24])).tolist() == [1, 1, 3, 3, 3]


@pytest.mark.parametrize("words", [1024, 1000])
def test_a_large_batch_draws_what_each_row_draws_alone(words):
    weights = torch.rand(100, words) * (torch.rand(100, words) < 0.05)
    noise = torch.cat([torch.rand(100, 3), torch.tensor([0, 1 - 2**-24]).expand(100, 2)], 1)
    together = draw(weights, noise)
    assert together.equal(torch.cat([draw(*row) for row in zip(weights[:, None], noise[:, None], strict=True)]))
    assert weights.gather(1, together).all()


def test_the_stepper_has_the_generators_logits_features_and_gradients():
    generator, actions = Generator(9, 4, 2, 5).eval(), pad([[4, END], [7, 8, 4, 5], [6, 6, END]])
    first, stepper = generator.start(pad(QUERIES), pad(OTHERS)), Stepper(generator, 0.7)
    ours, theirs, live, token = first, first, torch.arange(3), torch.full((3,), END)
    for position in range(4):
        found, ours = stepper.step(ours, token, position == 0, 0.7)
        wanted, theirs = generator.step(theirs, token, position == 0, 0.7)
        torch.testing.assert_close(found.softmax(1), wanted.softmax(1))
        going = (actions[live, position] != END).nonzero()[:, 0]
        ours, theirs, live, token = (
            ours.select(going),
            theirs.select(going),
            live[going],
            actions[live[going], position],
        )
    followed = [network.follow(first, actions) for network in (stepper, generator)]
    torch.testing.assert_close(*followed)
    weights, direction = [w for w in generator.parameters() if w is not generator.output.bias], torch.randn(9, 4)
    torch.testing.assert_close(*(torch.autograd.grad(each[0], weights, direction, True) for each in followed))


def test_a_frozen_generators_stepper_is_kept_until_its_weights_change():
    generator = Generator(9, 4, 2, 5).eval().requires_grad_(False)
    kept = for_decoding(generator, 0.7)
    assert for_decoding(generator, 0.7) is kept
    generator.load_state_dict(Generator(9, 4, 2, 5).state_dict())
    assert for_decoding(generator, 0.7) is not kept


def test_responses_of_many_lengths_are_followed_as_each_is_alone():
    generator, (queries, skeletons) = Generator(9, 4, 2, 5).eval(), torch.randint(4, 9, (2, 40, 3))
    responses = torch.randint(4, 9, (40, 40)) * (torch.arange(40) < torch.randperm(40)[:, None])
    together, rows, _ = generator.follow(generator.start(queries, skeletons), with_end(responses))
    for row in (slice(0, 1), slice(17, 18), slice(39, 40)):
        alone = generator.follow(generator.start(queries[row], skeletons[row]), with_end(responses[row]))[0]
        torch.testing.assert_close(together[rows == row.start], alone)
    assert (rows.diff() >= 0).all()


def stepwise_log_probability(generator, query, skeleton, actions):
    state, token, total = generator.start(pad([query]), pad([skeleton])), END, 0.0
    for position, action in enumerate(actions):
        logits, state = generator.step(state, torch.tensor([token]), position == 0, 1.0)
        total, token = total + logits.log_softmax(-1)[0, action].item(), action
    return total


def beam_search(generator, query, skeleton, width, max_length, repeats=True):
    return search(generator, generator.start(query, skeleton), len(query), width, max_length, repeats).responses[:, 0]


def test_a_wide_beam_finds_the_best_of_all_responses():
    generator = Generator(8, 4, 2, 5)
    generator.fuse.weight.data *= 8
    found = beam_search(generator, pad(QUERIES), pad(OTHERS), width=90, max_length=3)
    every = [[*words, END][:3] for length in (1, 2, 3) for words in itertools.product(range(4, 8), repeat=length)]
    for row, (query, skeleton) in enumerate(zip(QUERIES, OTHERS, strict=True)):
        best = max(
            every, key=lambda actions: stepwise_log_probability(generator, query, skeleton, actions) / len(actions)
        )
        assert with_end(found)[row, : len(best)].tolist() == best


def test_the_n_best_are_the_best_in_order():
    generator = Generator(8, 4, 2, 5)
    generator.fuse.weight.data *= 8
    found = search(generator, generator.start(pad(QUERIES[:1]), pad(OTHERS[:1])), 1, 30, 2, kept=30)
    every = [[*words, END][:2] for length in (1, 2) for words in itertools.product(range(4, 8), repeat=length)]
    scores = {tuple(row): stepwise_log_probability(generator, QUERIES[0], OTHERS[0], row) / 2 for row in every}
    assert [*map(tuple, with_end(found.responses[0, :20]).tolist())] == sorted(scores, key=scores.get, reverse=True)
    assert found.scores[0, 20:].isinf().all()


def test_decoding_without_repeats_breaks_a_loop():
    generator = Generator(8, 4, 2, 5)
    generator.output.bias.data[:] = torch.tensor([0, 0, 0, 0, 30, 20, 10, -10])
    looped, varied = (beam_search(generator, pad([[4]]), pad([[5]]), 1, 6, repeats) for repeats in (True, False))
    assert (looped.tolist(), varied.tolist()) == ([[4] * 6], [[4, 4, 5, 4, 6, 4]])
    generator = Generator(60, 4, 2, 5)
    generator.output.bias.data[57:] = torch.tensor([60, 40, 20])  # words too rare to come twice at all
    assert beam_search(generator, pad([[4]]), pad([[5]]), 1, 3, repeats=False).tolist() == [[57, 58, 59]]


def test_a_network_saves_with_its_weights_in_one_buffer_as_cudnn_keeps_them(tmp_path):
    masker = Masker(9, 4, 3)
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(masker.parameters()), masker.parameters())
    masker.save(tmp_path)
    torch.testing.assert_close(Masker.load(tmp_path).state_dict(), masker.state_dict())


def test_a_saved_network_opens_whole_and_a_damaged_or_newer_one_is_named(tmp_path):
    generator = Generator(9, 6, 3, 5)
    generator.save(tmp_path)
    torch.testing.assert_close(Generator.load(tmp_path).state_dict(), generator.state_dict())
    with pytest.raises(DialogymError, match="not a Dialogym masker folder"):
        Masker.load(tmp_path)
    (tmp_path / "weights.safetensors").write_bytes(b"cut off")
    with pytest.raises(DialogymError, match="damaged"):
        Generator.load(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps({"format": "dialogym-generator", "version": 99}))
    with pytest.raises(DialogymError, match="version 99"):
        Generator.load(tmp_path)
