"""What only a GPU shows: huge tensors, graphs, streams, compilation and reruns."""

import pytest
import torch

import tpnorm
from tests.ops import reference
from tests.ops.accuracy import BF16, assert_accurate, assert_identical, outputs_and_grads, randn
from tests.ops.cases import WIDTH, check_heads, check_logits, looping_rows, norm_reference
from tests.ops.fresh import run_python
from tpnorm.kernels.spec import QKNormInputs, QKNormSpec
from tpnorm.ops.cross_entropy.api import logit_grad_, logit_stats
from tpnorm.ops.qk_norm.api import split_normed_heads

pytestmark = pytest.mark.gpu
TAIL = 4
HUGE = (2**31 // 4096 + TAIL, 4096)

COLD_START = """
import hashlib, torch, tpnorm
torch.manual_seed(0)
x, residual, dy = torch.randn(3, 4099, 1024).cuda()
weight = torch.randn(1024).cuda().requires_grad_()
y, h = tpnorm.add_layer_norm(x.requires_grad_(), residual, weight, dropout_p=0.1)
y.backward(dy)
results = [t.detach().cpu().numpy().tobytes() for t in (y, h, x.grad, weight.grad)]
print(hashlib.sha256(b"".join(results)).hexdigest())
"""


def block(x, residual, weight, seed=3):
    y, h = tpnorm.add_layer_norm(x, residual, weight, dropout_p=0.5, seed=seed)
    return tpnorm.swiglu(y, bias=weight), h


def block_inputs(rows):
    return randn(rows, WIDTH), randn(rows, WIDTH), randn(WIDTH)


@pytest.fixture
def huge(much_gpu_memory):
    """Makes zeros with a random tail, which lies wholly past element 2^31."""

    def make():
        tensor = torch.zeros(HUGE, dtype=BF16, device="cuda")
        tensor[-TAIL:] = randn(TAIL, HUGE[1], dtype=BF16)
        return tensor

    return make


def assert_tails_accurate(fused, plain, x, vector, dy):
    def run(function, x, vector, dy):
        x, vector = x.detach().requires_grad_(), vector.detach().requires_grad_()
        y = function(x, vector)
        dx, dvector = torch.autograd.grad(y, (x, vector), dy)
        return y.detach()[-TAIL:].clone(), dx[-TAIL:].clone(), dvector

    tails = x[-TAIL:], vector, dy[-TAIL:]
    results = (
        run(fused, x, vector, dy),
        run(plain, *tails),
        run(plain, *[t.double() for t in tails]),
    )
    for name, *values in zip(("y", "dx", "dvector"), *results, strict=True):
        assert_accurate(name, *values, floor=0)


@pytest.mark.xdist_group("huge")
def test_norm_past_2_to_the_31_elements(huge):
    x, options = huge(), {"dropout_p": 0.1, "seed": 1}
    plain = norm_reference("add_rms_norm", {"x": x}, options | {"row_offset": HUGE[0] - TAIL})
    assert_tails_accurate(
        lambda x, weight: tpnorm.add_rms_norm(x, None, weight, **options)[0],
        lambda x, weight: plain(x=x, weight=weight)[0],
        x,
        randn(HUGE[1], dtype=BF16),
        huge(),
    )


@pytest.mark.xdist_group("huge")
def test_swiglu_past_2_to_the_31_elements(huge):
    assert_tails_accurate(
        lambda x, bias: tpnorm.swiglu(x, bias=bias),
        lambda x, bias: reference.gated(x, bias=bias, activation="silu"),
        huge(),
        randn(HUGE[1], dtype=BF16),
        huge()[:, : HUGE[1] // 2],
    )


@pytest.mark.xdist_group("huge")
def test_qk_norm_past_2_to_the_31_elements(huge):
    spec = QKNormSpec((30, 1, 1), seq_dim=0, triton=True, factor=1.0, eps=1e-6, zero_centered=False)
    inputs = QKNormInputs(randn(128), randn(128), None, None)

    def tails(packed):
        packed = packed[:, None].requires_grad_()
        heads = split_normed_heads(spec, packed, inputs)
        (dpacked,) = torch.autograd.grad(heads, packed, heads)
        return [head[:, :, -TAIL:].clone() for head in heads], dpacked[-TAIL:].clone()

    packed = huge()
    assert_identical(tails(packed), tails(packed[-TAIL:].clone()))


@pytest.mark.xdist_group("huge")
def test_logits_past_2_to_the_31_elements(huge):
    def tails(logits):
        ones = torch.ones(len(logits), dtype=torch.int64, device="cuda")
        stats = logit_stats(logits, ones, True)
        logit_grad_(logits, ones, ones, stats, (1.0, 0.0, 0.0), True)
        return stats[-TAIL:].clone(), logits[-TAIL:].clone()

    logits = huge()
    want = tails(logits[-TAIL:].clone())
    assert_identical(tails(logits), want)


def test_a_cuda_graph_draws_a_fresh_mask_at_each_replay():
    x, residual, weight = (t.requires_grad_() for t in block_inputs(64))
    upstream = randn(64, WIDTH)

    def step():
        y, h = tpnorm.add_rms_norm(x, residual, weight, dropout_p=0.5)
        gated = tpnorm.swiglu(y, h)
        return gated.detach(), h.detach(), *torch.autograd.grad(gated, (x, residual), upstream)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        gated, h, dx, dresidual = step()

    masks = []
    for _ in range(3):
        with torch.no_grad():
            x.copy_(randn(64, WIDTH).abs() + 0.5)
            graph.replay()
            keep = h != residual
            assert 0.4 < keep.float().mean() < 0.6
            assert_identical((h, dx), (2 * x * keep + residual, 2 * dresidual * keep))
            y = torch.nn.functional.rms_norm(h, (WIDTH,), weight, 1e-6)
            want = reference.gated(y, h, activation="silu")
            torch.testing.assert_close(gated, want, rtol=1e-5, atol=1e-5)
        assert not any(torch.equal(keep, earlier) for earlier in masks)
        masks.append(keep)


def test_kernels_run_on_the_current_stream():
    x, residual, weight = block_inputs(64)
    upstream = [randn(64, WIDTH // 2), randn(64, WIDTH)]

    def step(x):
        leaves = [t.detach().requires_grad_() for t in (x, residual, weight)]
        outputs = block(*leaves)
        return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]

    want, late, stream = step(x), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(late)  # fills this stream's memory pool: a first allocation would wait for the GPU
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would read the zeros
        got = step(late.copy_(x))
    stream.synchronize()
    assert_identical(got, want)


def test_a_drawn_seed_does_not_wait_for_the_gpu():
    inputs = [t.requires_grad_() for t in block_inputs(64)]
    block(*inputs, seed=None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        block(*inputs, seed=None)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu():
    inputs = block_inputs(64)
    got = outputs_and_grads(block, *[t.to("cuda:1") for t in inputs])
    assert torch.cuda.current_device() == 0
    assert {t.device.index for t in got} == {1}
    torch.testing.assert_close([t.to("cuda:0") for t in got], outputs_and_grads(block, *inputs))


def test_a_new_token_count_or_seed_compiles_nothing(monkeypatch):
    def step(rows):
        outputs_and_grads(lambda *t: block(*t, seed=rows**4), *block_inputs(rows))
        check_heads((rows, 3), (6, 2, 2), 64, "triton")

    def refuse(*_):
        raise AssertionError("a kernel was compiled")

    step(5)
    check_logits(1000, "triton")
    monkeypatch.setattr("tpnorm.kernels.launch.compile_variant", refuse)
    for rows in (1, 2, 16, 17, 1000, 4096):
        step(rows)
        labels = torch.zeros(rows, dtype=torch.int64, device="cuda")
        logit_stats(randn(rows, 1000), labels, True)


def test_reruns_are_bit_identical():
    inputs = block_inputs(looping_rows(WIDTH))
    want = outputs_and_grads(block, *inputs)
    for _ in range(3):
        assert_identical(outputs_and_grads(block, *inputs), want)


def test_cold_starts_are_bit_identical(tmp_path, capsys):
    """A new process with an empty kernel cache, against this one."""
    exec(COLD_START, {})
    assert run_python("-c", COLD_START, TRITON_CACHE_DIR=str(tmp_path)) == capsys.readouterr().out


@pytest.mark.parametrize("function", [tpnorm.add_rms_norm, tpnorm.add_layer_norm])
def test_a_repeated_call_matches_the_general_path(function):
    """The general path serves a call with `row_scale`, and ones leave its values as they are."""
    leaves = [t.requires_grad_() for t in (*block_inputs(64), randn(WIDTH))]
    upstream, results = [randn(64, WIDTH), randn(64, WIDTH)], []
    for options in ({"row_scale": torch.ones(64, device="cuda")}, {}, {}):
        torch.manual_seed(4)
        outputs = function(*leaves, dropout_p=0.5, row_offset=7, **options)
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    assert_identical(results[2], results[1])
    assert torch.equal(results[1][1], results[0][1])
    torch.testing.assert_close(results[1], results[0])
    with pytest.raises(ValueError, match="weight"):
        function(*leaves[:2], leaves[2][:-4], leaves[3], dropout_p=0.5, row_offset=7)
