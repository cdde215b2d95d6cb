"""Builds random operands for each operation, and checks it against its reference."""

from functools import partial

import torch

import tpnorm
from tests.ops import reference
from tests.ops.accuracy import DEVICE, F32, GPU, assert_accurate, check, randn
from tpnorm.kernels.spec import GatedSpec, QKNormInputs, QKNormSpec
from tpnorm.ops.cross_entropy.api import logit_grad_, logit_stats
from tpnorm.ops.gated.autograd import Gated
from tpnorm.ops.qk_norm.api import split_normed_heads
from tpnorm.ops.rotary.api import split_heads

WIDTH = 72  # where the width does not matter, one width keeps the number of compiled kernels down
OPERANDS = {
    "rms_norm": "weight bias",
    "layer_norm": "weight bias",
    "add_rms_norm": "residual weight bias x_bias row_scale",
    "add_layer_norm": "residual weight bias x_bias row_scale",
    "parallel_add_norm": "x1 residual weight bias weight1 bias1 x_bias row_scale",
}
ACTIVATIONS = {
    "silu": tpnorm.swiglu,
    "gelu": tpnorm.geglu,
    "gelu_tanh": partial(tpnorm.geglu, approximate="tanh"),
}


def looping_rows(width):
    """An odd number of rows, enough for persistent programs to go round more than once."""
    if not GPU:
        return max(3, 2**15 // max(width, 8)) | 1
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    return max(5, 3 * processors * 8192 // max(width, 8), 2 * processors * (width <= 32768)) | 1


def norm_tensors(shape, operands, dtype=F32, dtypes=None):
    shapes = {"x": shape, "x1": shape, "residual": shape, "row_scale": shape[:-1]}
    return {
        name: (randn(*shapes.get(name, shape[-1:])) + 0.25).to((dtypes or {}).get(name, dtype))
        for name in ["x", *operands.split()]
    }


def call_norm(name, **arguments):
    absent = {key: None for key in ("x1", "residual") if key in OPERANDS[name].split()}
    return getattr(tpnorm, name)(**absent | arguments)


def norm_reference(name, tensors, options):
    """The function `name` with `options` and its documented defaults, for tensors like these."""
    options, dtype = dict(options), tensors["x"].dtype
    centered = "layer" in name or options.pop("norm", None) == "layer"
    defaults = {
        "centered": centered,
        "eps": 1e-5 if centered else 1e-6,
        "out_dtype": dtype,
        "residual_dtype": torch.promote_types(dtype, tensors.get("residual", tensors["x"]).dtype),
        "round_to": dtype if options.pop("round_before_weight", False) else None,
    }
    outputs = (0, 1, 2) if "parallel" in name else (0, 2) if "add" in name else (0,)

    def function(**leaves):
        results = reference.norm(**leaves, **defaults | options)
        return tuple(results[i] for i in outputs)

    return function


def check_norm(
    name,
    shape,
    backend,
    dtype=F32,
    operands=None,
    *,
    dtypes=None,
    layout="contiguous",
    use=None,
    frozen=(),
    call=None,
    **options,
):
    """`operands` are the tensors beside x, by default all. `call` stands in for the function."""
    tensors = norm_tensors(shape, OPERANDS[name] if operands is None else operands, dtype, dtypes)
    if shape[-1] < 16:
        # With a tiny eps, narrow rows have gradients that are rounding noise times a huge rstd.
        options.setdefault("eps", 0.25)
    if options.get("dropout_p") or options.get("dropout1_p"):
        options.setdefault("seed", 0x1234_5678_9ABC_DEF0)
    return check(
        call or partial(call_norm, name, backend=backend, **options),
        norm_reference(name, tensors, options),
        tensors,
        layout=layout,
        use=use,
        frozen=frozen,
        rounding=dtype if options.get("round_before_weight") else None,
    )


def check_gated(
    activation,
    shape,
    backend,
    dtype=F32,
    operands="up",
    *,
    clamp=None,
    interleaved=False,
    bias_dtype=None,
    **how,
):
    """`shape` is the output's. Without "up" among the operands, gate is packed."""
    names = operands.split()
    gate_shape = shape if "up" in names else (*shape[:-1], 2 * shape[-1])
    tensors = {"gate": 2 * randn(*gate_shape, dtype=dtype)}
    tensors |= {name: randn(*shape, dtype=dtype) for name in names if name != "bias"}
    if "bias" in names:
        tensors["bias"] = randn(2 * shape[-1], dtype=bias_dtype or dtype)

    def fused(gate, up=None, multiplier=None, bias=None):
        if interleaved:
            spec = GatedSpec(activation, backend == "triton", clamp, interleaved=True)
            return Gated.apply(gate, up, multiplier, bias, spec)
        function = ACTIVATIONS[activation]
        return function(gate, up, multiplier=multiplier, bias=bias, clamp=clamp, backend=backend)

    plain = partial(reference.gated, activation=activation, clamp=clamp, interleaved=interleaved)
    return check(fused, plain, tensors, **how)


def rope_frequencies(dim):
    return (10000.0 ** (-torch.arange(0, dim, 2) / dim)).to(DEVICE)


def check_heads(
    tokens, counts, dim, backend, dtype=F32, *, seq_dim=0, rotate=True, last_position=None, **how
):
    frequencies, positions = rope_frequencies(dim) if rotate else None, None
    if last_position:
        positions = torch.randint(last_position, tokens if seq_dim else tokens[::-1]).to(DEVICE)
    rest = (frequencies, positions, counts, seq_dim)
    return check(
        lambda packed: split_heads(packed, *rest, backend == "triton", 1.0),
        lambda packed: reference.split_heads(packed, *rest),
        {"packed": randn(*tokens, sum(counts) * dim, dtype=dtype)},
        **how,
    )


def check_normed_heads(
    tokens,
    counts,
    dim,
    backend,
    dtype=F32,
    *,
    weight_dtype=None,
    seq_dim=0,
    rotary_dim=None,
    last_position=None,
    factor=1.0,
    eps=1e-3,
    zero_centered=False,
    **how,
):
    """A `rotary_dim` of 0 turns RoPE off."""
    turned, positions = dim if rotary_dim is None else rotary_dim, None
    frequencies = rope_frequencies(turned) if turned else None
    if last_position:
        positions = torch.randint(last_position, tokens if seq_dim else tokens[::-1]).to(DEVICE)
    spec = QKNormSpec(counts, seq_dim, backend == "triton", factor, eps, zero_centered)

    def fused(packed, q_weight, k_weight):
        inputs = QKNormInputs(q_weight, k_weight, frequencies, positions)
        return tuple(split_normed_heads(spec, packed, inputs))

    def normed_and_turned(heads, weight):
        wide = heads.to(torch.promote_types(heads.dtype, F32))
        normed = torch.nn.functional.rms_norm(wide, (dim,), None, eps)
        y = (normed * (weight.to(wide.dtype) + zero_centered)).to(heads.dtype)
        if not turned:
            return y
        leading = y[..., :turned].transpose(1, 2).flatten(2)
        (leading,) = reference.split_heads(leading, frequencies, positions, (y.shape[1],), 1)
        return torch.cat([factor * leading, y[..., turned:]], -1)

    def plain(packed, q_weight, k_weight):
        q, k, v = reference.split_heads(packed, None, None, counts, seq_dim)
        return normed_and_turned(q, q_weight), normed_and_turned(k, k_weight), v

    tensors = {"packed": randn(*tokens, sum(counts) * dim, dtype=dtype)}
    tensors |= {name: randn(dim, dtype=weight_dtype or dtype) for name in ("q_weight", "k_weight")}
    return check(fused, plain, tensors, **how)


def check_logits(width, backend, dtype=F32, smoothing=0.1, z_loss=1e-3):
    logits = 2 * randn(7, width, dtype=dtype)
    labels = torch.tensor([0, width - 1, width // 2, -1, width, width // 3, -100], device=DEVICE)
    counted = (labels != -100).long()

    def plain(x):
        x = x.detach().requires_grad_()
        wide = x.to(torch.promote_types(x.dtype, F32))
        stats = torch.stack([wide.logsumexp(1), reference.picked(wide, labels), wide.sum(1)], 1)
        reference.summed_loss(wide, labels, counted, smoothing, z_loss).backward()
        return stats.detach(), x.grad

    (plain_stats, plain_grad), (exact_stats, exact_grad) = plain(logits), plain(logits.double())
    stats = logit_stats(logits, labels, backend == "triton")
    for i, (name, floor) in enumerate([("lse", 2), ("label", 2), ("sum", 2 * width**0.5)]):
        assert_accurate(name, stats[:, i], plain_stats[:, i], exact_stats[:, i], floor=floor)
    terms = (1 - smoothing, smoothing / width, z_loss)
    logit_grad_(logits, labels, counted, stats, terms, backend == "triton")
    assert_accurate("gradient", logits, plain_grad, exact_grad, floor=width**-0.5)
    assert not logits[-1].any()
