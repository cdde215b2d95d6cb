"""The experts under any router, and the router."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.ops.accuracy import (
    BACKENDS_AND_DTYPES,
    DEVICE,
    F32,
    HALF,
    assert_accurate,
    assert_identical,
    check,
    needs_triton,
    outputs_and_grads,
    randn,
)
from tpnorm.kernels.spec import RouterSpec
from tpnorm.ops.experts.api import experts_swiglu
from tpnorm.ops.router.api import route, route_backward

GATES = {
    "silu": lambda g, u: F.silu(g) * u,
    "gelu": lambda g, u: F.gelu(g) * u,
    "gelu_tanh": lambda g, u: F.gelu(g, approximate="tanh") * u,
    "gpt_oss": lambda g, u: g * torch.sigmoid(1.702 * g) * (u + 1),
}


def every_token_through_every_expert(
    x,
    chosen,
    weights,
    gate_up,
    down,
    first_expert=0,
    gate_up_bias=None,
    down_bias=None,
    activation="silu",
    clamp=None,
    interleaved=False,
    num_experts=None,
):
    out = x * 0
    for index in range(len(down)):
        both = F.linear(x, gate_up[index], None if gate_up_bias is None else gate_up_bias[index])
        g, u = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)
        if clamp is not None:
            g, u = g.clamp(max=clamp), u.clamp(-clamp, clamp)
        bias = None if down_bias is None else down_bias[index]
        weight = (weights * (chosen == first_expert + index)).sum(1, keepdim=True)
        out = out + (weight * F.linear(GATES[activation](g, u), down[index], bias)).to(x.dtype)
    return out


def choices(tokens, experts, top_k):
    return torch.rand(tokens, experts).argsort(1)[:, :top_k].to(DEVICE)


def operands(chosen, hidden, ffn, here, dtype, bias=False):
    tensors = {
        "x": randn(len(chosen), hidden, dtype=dtype),
        "weights": randn(*chosen.shape),
        "gate_up": randn(here, 2 * ffn, hidden, dtype=dtype) * hidden**-0.5,
        "down": randn(here, hidden, ffn, dtype=dtype) * ffn**-0.5,
    }
    if bias:
        tensors["gate_up_bias"] = randn(here, 2 * ffn, dtype=dtype)
        tensors["down_bias"] = randn(here, hidden, dtype=dtype)
    return tensors


def check_experts(chosen, tensors, backend, frozen=(), layout="contiguous", **options):
    return check(
        lambda **given: experts_swiglu(chosen=chosen, **given, **options, backend=backend),
        lambda **given: every_token_through_every_expert(chosen=chosen, **given, **options),
        tensors,
        frozen=frozen,
        layout=layout,
        rounding=tensors["x"].dtype,
    )


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS_AND_DTYPES)
@pytest.mark.parametrize(("hidden", "ffn"), [(72, 40), (19, 7)], ids=["by TMA", "unaligned"])
def test_with_biases(hidden, ffn, backend, dtype):
    chosen = choices(210, 3, 2)  # more than a tile for each expert
    check_experts(chosen, operands(chosen, hidden, ffn, 3, dtype, bias=True), backend)


@pytest.mark.parametrize("activation", GATES)
def test_activation_with_a_clamp(activation, backend):
    chosen = choices(20, 2, 1)
    tensors = operands(chosen, 16, 8, 2, F32)
    check_experts(chosen, tensors, backend, activation=activation, clamp=0.7)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [40, 11])
def test_weights_stored_as_their_transposes(interleaved, width, backend):
    chosen = choices(20, 2, 2)
    tensors = operands(chosen, 24, width, 2, HALF, bias=True)
    tensors |= {name: tensors[name].mT.contiguous().mT for name in ("gate_up", "down")}
    got = check_experts(chosen, tensors, backend, interleaved=interleaved)
    assert got["gate_up"].mT.is_contiguous() and got["down"].mT.is_contiguous()


@pytest.mark.parametrize("layout", ["stepped", "offset"])
def test_strides_and_alignment(layout, backend):
    chosen = choices(9, 2, 1)
    check_experts(chosen, operands(chosen, 16, 8, 2, HALF, bias=True), backend, layout=layout)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_load_beyond_the_saved_rows(interleaved, backend):
    """All tokens choose the two experts that are here, of 16. Backward recomputes most rows."""
    chosen = choices(300, 2, 2) + 6
    tensors = operands(chosen, 16, 8, 2, HALF, bias=True)
    options = {"first_expert": 6, "num_experts": 16, "interleaved": interleaved}
    check_experts(chosen, tensors, backend, **options)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        tensors["x"].requires_grad_()
        experts_swiglu(chosen=chosen, **tensors, **options, backend=backend)
    assert (256, 16) in saved


def test_other_ranks_experts_and_repeated_choices(backend):
    chosen = torch.randint(300, (40, 3)).to(DEVICE) % 6 + 292
    tensors = operands(chosen, 16, 8, 3, F32, bias=True)
    check_experts(chosen, tensors, backend, first_expert=294, num_experts=300)


@pytest.mark.parametrize("frozen", [["gate_up", "down"], ["x", "weights"], ["x", "gate_up"]])
def test_frozen(frozen, backend):
    chosen = choices(9, 2, 1)
    check_experts(chosen, operands(chosen, 16, 8, 2, F32), backend, frozen=frozen)


@pytest.mark.parametrize(("tokens", "here"), [(5, 3), (0, 3), (5, 0)])
def test_an_expert_with_no_token_has_a_gradient_of_zeros(tokens, here, backend):
    chosen = torch.ones(tokens, 1, dtype=torch.int64, device=DEVICE)
    x, weights, *parameters = operands(chosen, 16, 8, here, HALF).values()
    x[:1] = math.nan  # it must stay with its own expert

    def run(x, weights, *parameters):
        return experts_swiglu(x, chosen, weights, *parameters, num_experts=3, backend=backend)

    out, _, _, *grads = outputs_and_grads(run, x, weights, *parameters)
    assert out[1:].isfinite().all() and (here or not out.any())
    for grad, parameter in zip(grads, parameters, strict=True):
        assert_identical(grad[::2], torch.zeros_like(parameter[::2]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chosen": torch.full((4, 1), 2)}, "chosen must be from 0 to 1, got 2"),
        ({"chosen": torch.zeros(3, 1, dtype=torch.int64)}, r"chosen must be \[4, top_k\]"),
        ({"gate_up": torch.zeros(2, 8, 16)}, r"gate_up must have shape \(2, 16, 16\)"),
        ({"first_expert": 1}, "num_experts must be at least 3"),
        ({"activation": "relu"}, "activation must be one of"),
    ],
)
def test_bad_arguments(change, message):
    chosen = torch.zeros(4, 1, dtype=torch.int64)
    tensors = {name: t.cpu() for name, t in operands(chosen, 16, 8, 2, F32).items()}
    with pytest.raises(ValueError, match=message):
        experts_swiglu(**{"chosen": chosen, **tensors, **change})


@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize(("hidden", "ffn"), [(2048, 768), (1000, 520)])
def test_real_sizes_are_right_and_repeat_their_bits(hidden, ffn):
    chosen = choices(3000, 16, 4)
    tensors = operands(chosen, hidden, ffn, 8, HALF)
    options = {"first_expert": 8, "num_experts": 16}
    check_experts(chosen, tensors, "triton", **options)

    def run(x, weights, *parameters):
        return experts_swiglu(x, chosen, weights, *parameters, **options)

    assert_identical(*[outputs_and_grads(run, *tensors.values()) for _ in range(2)])


@pytest.mark.gpu
@needs_triton
@pytest.mark.xdist_group("huge")
@pytest.mark.usefixtures("much_gpu_memory")
@pytest.mark.parametrize("hidden", [4096, 4100], ids=["by TMA", "unaligned"])
def test_tokens_rows_and_weights_past_two_to_the_31_elements(hidden):
    """Only the last tokens are not zero, and only they choose the last expert."""
    tokens, experts, ffn, last = 2**19 + 64, 2**12 + 8, 64, 32
    chosen = torch.arange(tokens, device=DEVICE)[:, None] % (experts - 1)
    chosen[-last:] = experts - 1
    small = operands(chosen[-last:], hidden, ffn, 1, HALF)
    counts = {"x": tokens, "weights": tokens, "gate_up": experts, "down": experts}
    large = {}
    for name, tensor in small.items():
        large[name] = tensor.new_zeros((counts[name], *tensor.shape[1:]))
        large[name][-len(tensor) :] = tensor
    results = []
    for tensors, choice in ((small, chosen[-last:] * 0), (large, chosen)):
        out = experts_swiglu(chosen=choice, **{n: t.requires_grad_() for n, t in tensors.items()})
        grads = torch.autograd.grad(out, list(tensors.values()), tensors["x"].detach())
        results.append([out.detach(), *grads])
    for want, got in zip(*results, strict=True):
        assert_identical(got[-len(want) :], want)


def plain_router(logits, chosen, real, sigmoid, normalize, seq_dim, batch):
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    weights = scores.gather(1, chosen)
    shares = scores / scores.sum(1, keepdim=True)
    both = torch.stack([shares, F.one_hot(chosen, logits.shape[1]).sum(1)], 1) * real[:, None, None]
    totals = both.unflatten(0, (batch, -1) if seq_dim else (-1, batch)).sum(seq_dim)
    return weights / weights.sum(1, keepdim=True) if normalize else weights, totals


@pytest.mark.parametrize(
    ("sigmoid", "normalize", "seq_dim", "replays", "experts"),
    [
        (False, True, 0, False, 5),
        (False, False, 1, True, 128),
        (True, True, 1, False, 70),
        (True, False, 0, True, 3),
    ],
)
def test_router(sigmoid, normalize, seq_dim, replays, experts, backend):
    spec, batch = RouterSpec(3, sigmoid, normalize, backend == "triton", seq_dim), 2
    logits, real = 2 * randn(batch * 21, experts), randn(batch * 21) > -0.5
    chosen = choices(len(logits), experts, 3) if replays else logits.topk(3).indices
    got = route(spec, logits, batch, chosen if replays else None, real)
    assert_identical(got.chosen.long(), chosen)
    dweights, dshares = randn(*chosen.shape), randn(batch, experts)
    dlogits = route_backward(spec, F32, logits, real, got.chosen, got.weights, dweights, dshares)

    def plain(dtype):
        leaf = logits.to(dtype).detach().requires_grad_()
        weights, totals = plain_router(leaf, chosen, real, sigmoid, normalize, seq_dim, batch)
        ((weights * dweights).sum() + (totals[:, 0] * dshares).sum()).backward()
        return weights.detach(), totals.detach(), leaf.grad

    results = (got.weights, got.totals, dlogits), plain(F32), plain(torch.float64)
    for name, *values in zip(("weights", "totals", "dlogits"), *results, strict=True):
        assert_accurate(name, *values)


def test_a_tie_goes_to_the_lower_number_and_nan_reaches_the_weights(backend):
    inf, nan = math.inf, math.nan
    logits = torch.tensor([[1, 2, 1, 1], [-inf, -inf, 0, -inf], [0, 1, nan, 2]], device=DEVICE)
    got = route(RouterSpec(2, False, True, backend == "triton", 0), logits, 1, None, None)
    assert got.chosen.tolist() == [[1, 0], [2, 0], [2, 3]]
    assert got.weights[1].tolist() == [1, 0] and got.weights[2].isnan().all()
