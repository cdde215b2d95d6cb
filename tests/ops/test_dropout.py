"""The dropout mask: its bits, its statistics and its seeds."""

import itertools

import pytest
import torch

import tpnorm
from tests.ops import reference
from tests.ops.accuracy import DEVICE, assert_identical, outputs_and_grads, randn
from tests.ops.cases import WIDTH, check_norm
from tpnorm.ops.dropout import draw_seed, philox

ZEROS, ONES = "0 0 0 0 0 0", "ffffffff " * 6
PI = "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0"
KNOWN_ANSWERS = [  # Random123's, for Philox4x32: rounds, counter and key, result
    (7, ZEROS, "5f6fb709 0d893f64 4f121f81 4f730a48"),
    (7, ONES, "5207ddc2 45165e59 4d8ee751 8c52f662"),
    (7, PI, "4dfccaba 190a87f0 c47362ba b6b5242a"),
    (10, ZEROS, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    (10, ONES, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (10, PI, "d16cfe09 94fdcceb 5001e420 24126ea1"),
]
SIGMAS = 6  # a fair mask goes past this once in 500 million statistics


def applied_mask(shape, p, backend, **options):
    ones = torch.ones(shape, device=DEVICE)
    return tpnorm.add_rms_norm(ones, None, dropout_p=p, backend=backend, **options)[1] != 0


def signs(shape=(512, 512), **options):
    return tpnorm.dropout_mask(shape, 0.5, device=DEVICE, **options).double() * 2 - 1


def assert_uncorrelated(a, b):
    assert (a * b).sum().abs() < SIGMAS * a.numel() ** 0.5


@pytest.mark.parametrize(("rounds", "given", "answer"), KNOWN_ANSWERS)
def test_philox_known_answers(rounds, given, answer):
    *counter, k0, k1 = (int(word, 16) for word in given.split())
    want = [int(word, 16) for word in answer.split()]
    signed = ((k1 << 32 | k0) + 2**63) % 2**64 - 2**63
    for seed in (signed, torch.tensor(signed)):
        assert [int(word) for word in philox(torch.tensor(counter), seed, rounds)] == want
    assert [int(word) for word in reference.philox(counter, (k0, k1), rounds)] == want


@pytest.mark.parametrize("seed", [0, 1, -1, 2**31, 2**32 + 5, 2**63 - 1, -(2**63), 2**64 - 2])
@pytest.mark.parametrize("row_offset", [0, 2**31 - 3, 2**32 - 3])
def test_bits(seed, row_offset, backend):
    shape, options = (6, WIDTH), {"seed": seed, "row_offset": row_offset}
    want = reference.keep_mask(shape, 0.3, seed, row_offset).to(DEVICE)
    assert_identical(tpnorm.dropout_mask(shape, 0.3, device=DEVICE, **options), want)
    assert_identical(applied_mask(shape, 0.3, backend, **options), want)


@pytest.mark.parametrize("shape", [(2, 3, 5), (3, 2, 4, 17), (0, 2, 8), (2, 3, 0)])
@pytest.mark.parametrize(("seq_dim", "branch"), [(0, 1), (1, 0)])
def test_dropout_mask_options(shape, seq_dim, branch):
    got = tpnorm.dropout_mask(shape, 0.4, seed=7, row_offset=3, seq_dim=seq_dim, branch=branch)
    assert_identical(got, reference.keep_mask(shape, 0.4, 7, 3, seq_dim, branch))


@pytest.mark.parametrize("seq_dim", [0, 1])
def test_any_split_of_the_sequence_gives_one_mask(seq_dim, backend):
    def mask(length, start):
        shape = (3, length, WIDTH) if seq_dim else (length, 3, WIDTH)
        return applied_mask(shape, 0.5, backend, seed=4, row_offset=start * 3, seq_dim=seq_dim)

    shards = torch.cat([mask(1, 0), mask(4, 1), mask(2, 5)], seq_dim)
    want = reference.keep_mask((7, 3, WIDTH), 0.5, 4).to(DEVICE)
    assert_identical(shards.transpose(0, seq_dim), want)


def test_a_seed_tensor_may_be_stepped_before_backward(backend):
    seed, x = torch.tensor([-9], device=DEVICE), randn(6, WIDTH, grad=True)
    want = reference.keep_mask(x.shape, 0.5, -9).to(DEVICE)
    assert_identical(tpnorm.dropout_mask(x.shape, 0.5, seed=seed), want)
    h = tpnorm.add_rms_norm(x, None, dropout_p=0.5, seed=seed, backend=backend)[1]
    seed += 1
    h.sum().backward()
    assert_identical((h, x.grad), (x * want * 2, want * 2.0))


def test_drawn_seeds_follow_torchs_generator(backend):
    def two_masks(seed, rows=6):
        torch.manual_seed(seed)
        first = applied_mask((rows, WIDTH), 0.5, backend)[:6]
        return first, applied_mask((6, WIDTH), 0.5, backend)

    first, second = two_masks(1)
    assert_identical(two_masks(1, rows=11), (first, second))  # whatever the size of the shard
    assert not torch.equal(first, second)
    assert not torch.equal(first, two_masks(2)[0])


def test_a_rate_of_zero_leaves_the_generator_alone(backend):
    want = torch.rand(4, device=DEVICE)
    torch.manual_seed(0)
    assert applied_mask((6, WIDTH), 0.0, backend).all()
    assert_identical(torch.rand(4, device=DEVICE), want)


def test_a_rate_of_one_gives_zeros(backend):
    def function(x):
        return tpnorm.add_rms_norm(x, None, dropout_p=1.0, backend=backend)

    x = randn(6, WIDTH)
    x[0, :2] = torch.tensor([torch.inf, torch.nan])
    assert not any(result.any() for result in outputs_and_grads(function, x))
    check_norm("add_rms_norm", (6, WIDTH), backend, operands="residual weight", dropout_p=1)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_rate(p):
    dropped = (~tpnorm.dropout_mask((1024, 1024), p, seed=11, device=DEVICE)).double()
    lanes = dropped.view(-1, 8)  # each takes its own 16 bits of a Philox call
    for samples in [dropped.view(-1, 1), lanes] + [dropped, dropped.T] * (p >= 0.1):
        spread = (p * (1 - p) / len(samples)) ** 0.5
        assert (samples.mean(0) - p).abs().max() < SIGMAS * spread + 2**-17


@pytest.mark.parametrize("axis", [0, 1])
def test_no_two_rows_or_columns_are_correlated(axis):
    lines = signs((128, 4096), seed=3) if axis == 0 else signs((4096, 128), seed=3).T
    scores = (lines @ lines.T / 64)[~torch.eye(128, dtype=torch.bool, device=DEVICE)]
    assert scores.abs().max() < SIGMAS
    assert 0.9 < scores.var() < 1.1


def test_branches_seeds_and_far_rows_are_uncorrelated():
    masks = [signs(seed=seed) for seed in (0, 1, 2, 2**32, 2**63)]
    masks += [signs(seed=0, branch=1), signs(seed=1, branch=1)]
    masks += [signs(seed=0, row_offset=offset) for offset in (1, 512, 2**32)]
    for a, b in itertools.combinations(masks, 2):
        assert_uncorrelated(a, b)


def test_successive_drawn_seeds_are_uncorrelated():
    masks = []
    for seed in range(3):
        torch.manual_seed(seed)
        masks += [
            signs((128, 512), seed=draw_seed(torch.empty(0, device=DEVICE))) for _ in range(6)
        ]
    for a, b in itertools.combinations(masks, 2):
        assert_uncorrelated(a, b)
