"""torch.compile, and the custom operators behind it."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests.ops.accuracy import DEVICE, F32, assert_identical, outputs_and_grads, randn
from tests.ops.cases import WIDTH, rope_frequencies
from tpnorm.kernels.spec import GatedSpec, NormInputs, NormSaved, NormSpec, Seed, WantedVectors
from tpnorm.ops.rotary.api import split_heads

# A compiled backward gets zeros for unused outputs, which picks another kernel variant.
assert_same = partial(torch.testing.assert_close, rtol=1e-5, atol=2e-5)
compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def recompiling(allowed):
    return torch._dynamo.config.patch(error_on_recompile=not allowed)


def block(x, residual, weight, scale, *, backend, seq_dim=0):
    y, y1, h = tpnorm.parallel_add_norm(
        x,
        x.sin(),
        residual,
        weight,
        weight,
        weight,
        row_scale=scale,
        x_bias=weight,
        dropout_p=0.25,
        seed=7,
        row_offset=x.shape[0],
        seq_dim=seq_dim,
        backend=backend,
    )
    gated = tpnorm.swiglu(y, y1, clamp=3.0, backend=backend)
    y, h = tpnorm.add_layer_norm(gated, h, weight, backend=backend)
    return tpnorm.geglu(tpnorm.rms_norm(y, weight, backend=backend), backend=backend), h


def block_inputs(*leading):
    return randn(*leading, WIDTH), randn(*leading, WIDTH), randn(WIDTH), randn(*leading)


@pytest.mark.parametrize(("leading", "seq_dim"), [((), 0), ((3,), 1)])
@pytest.mark.slow
def test_one_graph_serves_every_token_count(leading, seq_dim, backend):
    function = partial(block, backend=backend, seq_dim=seq_dim)
    dynamic = compiled(function, dynamic=True)
    for tokens in (5, 8, 17):
        inputs = block_inputs(*leading, tokens)
        with recompiling(allowed=False):
            assert_same(outputs_and_grads(dynamic, *inputs), outputs_and_grads(function, *inputs))


@pytest.mark.slow
def test_inductor():
    function, inputs = partial(block, backend=None), block_inputs(5)
    got = outputs_and_grads(compiled(function, backend="inductor"), *inputs)
    for result, want in zip(got, outputs_and_grads(function, *inputs), strict=True):
        assert (result - want).norm() < 1e-5 * want.norm()


@pytest.mark.parametrize(
    ("compiler", "reentrant"),
    [
        ("aot_eager", None),
        ("aot_eager", False),
        ("aot_eager", True),
        pytest.param("inductor", False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_drawn_masks_are_fresh_and_backward_uses_them(compiler, reentrant):
    def drop(x):
        return tpnorm.add_rms_norm(x, None, dropout_p=0.5)[1]

    def twice(x):
        run = drop if reentrant is None else partial(checkpoint, drop, use_reentrant=reentrant)
        return run(x), run(x)

    function, masks = compiled(twice, backend=compiler), []
    for _ in range(2):
        x = torch.ones(6, WIDTH, device=DEVICE, requires_grad=True)
        first, second = function(x)
        (first + 4 * second).sum().backward()
        assert_identical(x.grad, first + 4 * second)
        masks += [first, second]
    assert len(torch.stack(masks).detach().unique(dim=0)) == 4


@pytest.mark.slow
def test_a_new_seed_compiles_at_most_once_more():
    def function(x, seed):
        return tpnorm.add_rms_norm(x, None, dropout_p=0.5, seed=seed)

    fast, x = compiled(function), randn(6, WIDTH)
    for seed in (5, 6, 2**40, 8):
        with recompiling(allowed=seed == 6):
            assert_same(fast(x, seed), function(x, seed))


def test_modules_and_unused_outputs(backend):
    module = tpnorm.AddLayerNorm(WIDTH, backend=backend, device=DEVICE)
    inputs = randn(6, WIDTH), randn(6, WIDTH)

    def function(x, residual):
        return module(x, residual)[0]

    want = [*outputs_and_grads(function, *inputs), module.weight.grad]
    module.zero_grad()
    assert_same([*outputs_and_grads(compiled(function), *inputs), module.weight.grad], want)


def test_buffers(backend):
    def function(x, residual):
        tpnorm.add_rms_norm(x, residual, out=x, residual_out=residual, backend=backend)
        tpnorm.swiglu(x, residual, out=x, backend=backend)

    want = randn(6, WIDTH), randn(6, WIDTH)
    got = [tensor.clone() for tensor in want]
    function(*want)
    compiled(function)(*got)
    assert_same(got, want)


def test_split_heads(backend):
    frequencies = rope_frequencies(64)

    def function(packed):
        return tuple(split_heads(packed, frequencies, None, (6, 2, 2), 0, backend == "triton", 1.0))

    dynamic = compiled(function, dynamic=True)
    for tokens in (5, 9):
        packed = randn(tokens, 3, 640)
        with recompiling(allowed=False):
            assert_same(outputs_and_grads(dynamic, packed), outputs_and_grads(function, packed))


def operator_calls(triton):
    """Arguments for every operator, by name."""

    def rows(count, grad=False):
        return [randn(6, WIDTH, grad=grad) for _ in range(count)]

    plain = NormSpec(centered=False, eps=1e-6, out_dtype=F32, triton=triton)
    full = plain._replace(
        centered=True,
        zero_centered=True,
        sum_dtype=F32,
        two_outputs=True,
        drops=True,
        threshold=9000,
        keep_scale=1.2,
        threshold1=20000,
        keep_scale1=1.4,
        row_offset=3,
    )
    gate = GatedSpec("silu", triton, clamp=2.0)
    seed = torch.tensor(3, device=DEVICE)
    vectors = {name: randn(WIDTH, grad=True) for name in WantedVectors._fields}
    x, residual, x1 = rows(3, True)
    inputs = NormInputs(x, residual, row_scale=randn(6, grad=True), x1=x1, **vectors)
    saved = NormSaved(*rows(1), randn(12), randn(WIDTH), randn(WIDTH), randn(6), seed)
    saved = saved._replace(x=rows(1)[0], gate=randn(WIDTH), scale=randn(WIDTH), shift=randn(WIDTH))
    heads = [randn(3, count, 5, 64) for count in (6, 2, 2)]
    qk_norm, rope = ([6, 2, 2], 0, triton, 1.0, 1e-6, False), (rope_frequencies(64), None)
    labels = torch.arange(6, device=DEVICE)
    loss = (randn(6, 16), randn(1000, 16), labels, labels % 2)
    return {
        "keep_mask": [(randn(0), [3, 2, 13], 9000, 0, seed, 5, 1, 1)],
        "summed_loss": [(True, True, False, 1000, 0.1, 0.01, "", triton, *loss)],
        "after": [rows(2)],
        "draw_seed": [(seed,)],
        "norm": [
            (*plain, *NormInputs(*rows(1, True)), *Seed()),
            (*full, *inputs, *Seed(on_device=seed)),
        ],
        "norm_backward": [(*full, *rows(3), *saved, *Seed(0, seed), *[True] * 8, *[F32] * 5)],
        "gated": [(*gate, *rows(3, True), randn(2 * WIDTH, grad=True))],
        "gated_backward": [(*gate, *rows(3), None, randn(2 * WIDTH), True, True)],
        "split_heads": [
            (randn(5, 3, 640, grad=True), rope_frequencies(64), None, [6, 2, 2], 0, triton, 1.0)
        ],
        "join_heads": [(heads, rope_frequencies(64), None, 0, triton, 1.0)],
        "split_normed_heads": [
            (*qk_norm, randn(5, 3, 640, grad=True), randn(64, grad=True), randn(64), *rope)
        ],
        "join_normed_heads": [
            (*qk_norm, heads, randn(5, 3, 512), randn(64), randn(64), *rope, with_dweights)
            for with_dweights in (True, False)
        ],
    }


OPERATORS = ["norm", "norm_backward", "gated", "gated_backward", "split_heads", "join_heads"]
OPERATORS += ["split_normed_heads", "join_normed_heads"]
OPERATORS += ["summed_loss", "keep_mask", "draw_seed", "after"]


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.slow
def test_opcheck(name, backend):
    for arguments in operator_calls(backend == "triton")[name]:
        torch.library.opcheck(getattr(torch.ops.tpnorm, name).default, arguments)


class _FirstCalls(TorchDispatchMode):
    """The arguments with which compiled code first calls each of the other operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tpnorm" and func._opname not in OPERATORS:
            copies = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
            self.calls.setdefault(func, copies)
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_opcheck_on_every_other_operator():
    torch.compiler.reset()
    options = {"tp_group": torch.distributed.group.WORLD, "device": DEVICE}
    gated = tpnorm.PreNorm(
        tpnorm.AddRMSNorm(32, **options), tpnorm.SwiGLUMLP(32, 64, fp8=True, **options)
    )
    ungated = tpnorm.ParallelMLP(32, 64, fp8=True, **options)
    attention = tpnorm.ParallelAttention(32, 2, sliding_window=2, **options)
    striped = tpnorm.ParallelAttention(32, 2, cp_group=options["tp_group"], device=DEVICE)
    experts = tpnorm.MixtureOfExperts(32, 16, 4, 2, **options)
    embedding = tpnorm.VocabParallelEmbedding(5, 32, **options)
    weight, labels = randn(5, 32, grad=True), torch.arange(8, device=DEVICE).view(4, 2) % 5

    def model(x):
        y = attention(ungated(gated(x + embedding(labels.repeat(2, 1)))[0]))
        return tpnorm.linear_log_probs(experts(striped(y)), weight, labels)[0].sum()

    with _FirstCalls() as recorder:
        compiled(model)(randn(4, 2, 32, grad=True)).backward()
    for operator, arguments in recorder.calls.items():
        # torch's check of the schema cannot compare FP8 tensors.
        checks = ["test_faketensor", *["test_schema"] * ("fp8" not in operator._opname)]
        torch.library.opcheck(operator, arguments, test_utils=checks)

    ours = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("tpnorm::")]
    checked = [*OPERATORS, *(operator._opname for operator in recorder.calls)]
    # tests/interleave/test_copy_engines.py checks these.
    checked += ["gather_matmul", "matmul_reduce_scatter"]
    assert not (odd := set(ours) ^ {f"tpnorm::{name}" for name in checked}), odd
