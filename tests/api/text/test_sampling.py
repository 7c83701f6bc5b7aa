"""The sampling layers, beside the distributions that transformers' own logits processors give."""

from functools import cache

import numpy as np
import pytest
from scipy.stats import chi2

import lahar
from lahar.text._options import FALLBACK, Options, defaults_in
from lahar.text._sampling_feeds import Sampler
from lahar.text._sampling_layers import sampling_layers
from tests.answers import normal
from tests.graphs.samples import only_on

layers = cache(sampling_layers)
on_devices = only_on("vulkan", "discrete", "minimal")


def expected_distribution(logits, options, prompt):
    import torch
    import transformers as t

    steps = {
        "repetition_penalty": t.RepetitionPenaltyLogitsProcessor,
        "temperature": t.TemperatureLogitsWarper,
        "top_k": t.TopKLogitsWarper,
        "top_p": t.TopPLogitsWarper,
        "min_p": t.MinPLogitsWarper,
    }
    scores = torch.tensor(logits[None], dtype=torch.float64)
    for name, step in steps.items():
        if (value := getattr(options, name)) is not None:
            scores = step(value)(torch.tensor([prompt]), scores)
    return scores.softmax(1)[0].numpy()


def sample(runner, sampler, logits):
    return sampler.accept(runner.run({"logits": logits[None, None], **sampler.feeds}))


def first_tokens(runner, logits, count, prompt=(0,), **options):
    samplers = (Sampler(Options(seed=seed, **options), prompt, len(logits)) for seed in range(count))
    return np.array([sample(runner, sampler, logits).token for sampler in samplers])


def assert_drawn_from(tokens, distribution):
    """Pearson's test, with the rare tokens in one bin."""
    assert distribution[tokens].all(), "a token that was filtered out has been drawn"
    counts, expected = np.bincount(tokens, minlength=len(distribution)), distribution * len(tokens)
    rare = expected < 5
    counts, expected = np.append(counts[~rare], counts[rare].sum()), np.append(expected[~rare], expected[rare].sum())
    error = ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()
    assert error < chi2.isf(1e-5, len(expected))


CASES = [
    {"temperature": 0.7},
    {"temperature": 2.0, "top_k": 5},
    {"temperature": 1.5, "top_p": 0.4},
    {"temperature": 1.5, "min_p": 0.2},
    {"temperature": 3.0, "top_k": 70, "top_p": 0.3, "min_p": 0.01, "repetition_penalty": 2.0},
]


@on_devices
def test_draws_follow_the_distribution_that_transformers_gives(load):
    logits = 2 * normal(333)
    runner, prompt = load(layers("float32", len(logits))), [*np.argsort(logits)[-4::2].tolist(), int(logits.argmin())]
    for options in CASES:
        tokens = first_tokens(runner, logits, 600, prompt, **options)
        assert_drawn_from(tokens, expected_distribution(logits, Options(**options), prompt))


@pytest.mark.slow
@pytest.mark.parametrize("options", [*CASES, {"top_k": 2000, "top_p": 0.9}, {"top_p": 0.95}], ids=str)
@on_devices
def test_draws_from_a_real_vocabulary_follow_it_too(load, options):
    logits = 3 * normal(151_936)
    tokens = first_tokens(load(layers("float32", len(logits))), logits, 1000, **options)
    assert_drawn_from(tokens, expected_distribution(logits, Options(**options), [0]))


@on_devices
def test_a_filter_keeps_the_token_at_its_edge_and_not_the_next(load):
    """The logits are so close that every kept token is drawn."""
    logits = np.full(333, -np.inf, np.float32)
    logits[np.arange(12) * 27] = 50 - 1e-3 * np.arange(12)
    runner = load(layers("float32", len(logits)))
    for options, kept in [
        ({"top_k": 1}, 1),
        ({"top_k": 7}, 7),
        ({"top_k": 40}, 12),
        ({"top_k": 10**9}, 12),
        ({"top_p": 0.0}, 1),
        ({"top_p": 0.45}, 6),
        ({"top_k": 8, "top_p": 0.45}, 4),
        ({"min_p": np.exp(-2.5e-3)}, 3),
        ({"min_p": 1}, 1),
        ({"temperature": 100, "top_k": 3}, 3),
        ({"temperature": 1e-40}, 1),
    ]:
        assert set(first_tokens(runner, logits, 100, **options)) == set(np.arange(kept) * 27), options


def test_greedy_choice_with_penalties_and_logprobs_is_numpys(load):
    logits = normal(333)
    logits[[7, 3]] = 4  # The first of two equals wins.
    options = Options(temperature=0, repetition_penalty=1.3, presence_penalty=0.2, frequency_penalty=0.4, logprobs=3)
    runner, sampler, counts = load(layers("float32", 333)), Sampler(options, [5, 9], 333), np.zeros(333)
    logprobs = logits - np.log(np.exp(logits.astype(float)).sum())
    for _ in range(40):
        seen = (counts > 0) | np.isin(np.arange(333), [5, 9])
        scores = np.where(seen, np.minimum(logits * 1.3, logits / 1.3), logits) - 0.2 * (counts > 0) - 0.4 * counts
        token, logprob, top = sample(runner, sampler, logits)
        counts[token] += 1
        assert (token, logprob) == (scores.argmax(), pytest.approx(logprobs[token], abs=1e-5))
        assert top == tuple((x, pytest.approx(logprobs[x], abs=1e-5)) for x in np.argsort(-logits, kind="stable")[:3])
    assert counts.max() > 2


def test_a_grammars_mask_holds_even_against_far_likelier_tokens(load):
    logits, mask = np.full(333, 1e4, np.float32), np.zeros(352, bool)
    logits[[31, 32, 332]], mask[[31, 32, 332]] = -1e4, True
    runner, sampler = load(layers("float32", 333)), Sampler(Options(seed=0, top_k=5), [0], 333)
    sampler.allow(np.packbits(mask, bitorder="little").view(np.int32))
    assert {sample(runner, sampler, logits).token for _ in range(40)} == {31, 32, 332}


@on_devices
def test_one_replys_draws_are_independent_and_the_same_on_every_device(load):
    logits, on_host = np.zeros(333, np.float32), lahar.Runner(layers("float32", 333), "host")
    with on_host:
        samplers = {x: Sampler(Options(seed=-5), [0], 333) for x in (load(layers("float32", 333)), on_host)}
        ours, hosts = ([sample(*pair, logits).token for _ in range(300)] for pair in samplers.items())
    assert ours == hosts
    assert_drawn_from(np.array(ours[1:]) % 9 * 3 + np.array(ours[:-1]) % 3, np.full(27, 1 / 27))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_have_overflowed_raise(load, bad):
    with pytest.raises(lahar.GraphError, match="logits are not numbers"):
        first_tokens(load(layers("float32", 333)), np.float32([1] * 332 + [bad]), 1)


@pytest.mark.no_device
@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": x} for x in (-1, np.nan, np.inf, "1", True)),
        *({"top_k": 1.5}, {"top_p": 1.1}, {"max_tokens": 0}, {"repetition_penalty": 0}, {"seed": 2**64}),
        *({"logprobs": 21}, {"stop": [""]}, {"stop": 1}, {"stop": b"x"}, {"schema": "{}"}),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(lahar.InputError, match=f"^{next(iter(options))} must be"):
        Options(**options)


@pytest.mark.no_device
def test_the_caller_goes_before_the_repository_and_the_fallback_serves_only_if_both_are_silent():
    sampled = defaults_in({"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05})
    assert Options(top_p=1).with_defaults(sampled) == Options(temperature=0.6, top_p=1, repetition_penalty=1.05)
    assert Options().with_defaults(defaults_in({"do_sample": False, "temperature": 0.6})).temperature == 0
    assert Options().with_defaults(defaults_in({"eos_token_id": 2})) == FALLBACK
    assert Options(temperature=0).with_defaults(defaults_in({})) == Options(temperature=0)
    with pytest.raises(lahar.FormatError, match=r"generation_config\.json, top_p must be"):
        defaults_in({"top_p": 7})


@pytest.mark.no_device
@pytest.mark.filterwarnings("error")
def test_a_generation_config_is_read_as_it_is_written_and_what_is_not_followed_is_named():
    assert [defaults_in({"top_k": x}).top_k for x in (None, -1, 0, 50.0)] == [None, 0, 0, 50]
    assert defaults_in({"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "suppress_tokens": []}) == Options()
    with pytest.warns(UserWarning, match="does not follow no_repeat_ngram_size, suppress_tokens in"):
        defaults_in({"no_repeat_ngram_size": 3, "suppress_tokens": [0]})
