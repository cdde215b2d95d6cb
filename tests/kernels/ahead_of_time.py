"""Builds the main variants of every kernel for chips that need not be here.

Run it without the interpreter. The operations run on CPU tensors with each launch replaced by a
compilation, so the variants are those that a call on that chip would pick. Prints JSON lines.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import tpnorm
import tpnorm.kernels
from tpnorm.kernels import launch
from tpnorm.kernels.spec import GatedInputs, GatedSpec, NormInputs, QKNormInputs, QKNormSpec
from tpnorm.kernels.tiles import Chip
from tpnorm.ops.attention.api import varlen_attention
from tpnorm.ops.bias_activation.api import bias_activation
from tpnorm.ops.cross_entropy import api as cross_entropy
from tpnorm.ops.fp8 import api as fp8
from tpnorm.ops.gated import autograd as gated
from tpnorm.ops.log_probs import api as log_probs
from tpnorm.ops.norm.api import fused_norm
from tpnorm.ops.norm.arguments import NormOptions
from tpnorm.ops.qk_norm.api import split_normed_heads
from tpnorm.ops.rotary.api import split_heads
from tpnorm.ops.symmetric.api import symmetric_product

CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Chip(108, 163 * 1024, 8)),
    "sm_90": (GPUTarget("cuda", 90, 32), Chip(132, 227 * 1024, 9)),
    "sm_100": (GPUTarget("cuda", 100, 32), Chip(148, 227 * 1024, 10)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Chip(304, 64 * 1024)),
}
MODULES = [
    importlib.import_module(f"tpnorm.kernels.{found.name}")
    for found in pkgutil.iter_modules(tpnorm.kernels.__path__)
]


def leaf(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])


def call_everything():
    x, stream, weight = leaf(2, 8192), leaf(2, 8192, dtype=torch.float32), leaf(8192)
    backward(*tpnorm.add_rms_norm(x, stream, weight))  # the deepest use of shared memory
    x, vectors = leaf(2, 4, 3072), leaf(4, 3 * 3072).chunk(3, -1)
    gate, scale, shift = vectors
    backward(*tpnorm.add_layer_norm(x, x, gate=gate, scale=scale, shift=shift, dropout_p=0.1))
    x = leaf(2, 4096)
    backward(tpnorm.geglu(x, x, multiplier=x, bias=leaf(8192), clamp=7.0))
    spec, inputs = GatedSpec("silu", triton=True, interleaved=True), GatedInputs(x)
    gated.backward(spec, gated.forward(spec, inputs), inputs, with_dbias=False, with_output=True)
    backward(bias_activation(x, leaf(4096), "gelu_tanh", True))
    positions = torch.zeros(2, 4, dtype=torch.int64)
    backward(*split_heads(leaf(4, 2, 1536), torch.ones(64), positions, (8, 2, 2), 0, True, 1.0))
    call_qk_norm(torch.ones(64), positions)
    spans = tpnorm.TokenLayout(2, 4, sliding_window=2).spans
    for head_dim, dtype in ((128, torch.bfloat16), (256, torch.bfloat16), (128, torch.float32)):
        q, k = leaf(2, 4, 4, head_dim, dtype=dtype), leaf(2, 2, 4, head_dim, dtype=dtype)
        backward(varlen_attention(q, k, k, spans, triton=True))
    gram = torch.zeros(1, 512, 512, dtype=torch.float16)
    symmetric_product(gram, gram, added=gram, triton=True)
    logits, labels = leaf(4, 32000), positions[0]
    stats = cross_entropy.logit_stats(logits, labels, True)
    cross_entropy.logit_grad_(logits, labels, labels, stats, (1.0, 0.0, 0.0), True)
    share = torch.zeros(4, 4)
    log_probs.write_stats(logits, labels, 0, 1.0, share, True)
    log_probs.logit_grad_(logits, labels, 0, 1.0, share, share[:, :2], True)


def call_qk_norm(frequencies, positions):
    spec = QKNormSpec((8, 2, 2), seq_dim=0, triton=True, factor=1.0, eps=1e-6, zero_centered=False)
    inputs = QKNormInputs(leaf(128), leaf(128), frequencies, positions)
    backward(*split_normed_heads(spec, leaf(4, 2, 1536), inputs))


def call_experts(dtype=torch.bfloat16, **options):
    layer = tpnorm.MixtureOfExperts(256, 256, 2, 1, dtype=dtype, device="cpu", **options)
    for child in layer.linears():
        child.weight.main_grad = torch.zeros(child.weight.shape)
    backward(layer(leaf(2, 256, dtype=dtype)))


def call_rare_variants():
    backward(tpnorm.rms_norm(leaf(2, 40960), leaf(40960)))
    x, w = leaf(2, 2, 128), leaf(128)
    backward(
        *tpnorm.parallel_add_norm(
            x,
            x,
            x,
            w,
            w,
            w,
            w,
            norm="layer",
            dropout_p=0.1,
            seq_dim=1,
            x_bias=w,
            row_scale=leaf(2, 2),
            zero_centered=True,
            round_before_weight=True,
        )
    )
    half_a_batch = NormOptions(centered=False, eps=1e-6, adds=True, dropout_p=0.1, row_gap=1)
    y, _, h = fused_norm(half_a_batch, NormInputs(x, x, w))
    backward(y, h)
    backward(*split_heads(leaf(4, 2, 1536), torch.ones(48), None, (8, 2, 2), 0, True, 1.2))
    call_qk_norm(torch.ones(48), None)
    call_qk_norm(None, None)


def call_fp8(choices):
    for fp8_gate_up in choices:
        options = {"device": "cpu", "dtype": torch.bfloat16}
        sublayer = tpnorm.SwiGLUMLP(
            256, 256, fp8=True, fp8_gate_up=fp8_gate_up, clamp=7.0, **options
        )
        backward(*tpnorm.PreNorm(tpnorm.AddLayerNorm(256, **options), sublayer)(leaf(2, 256)))
    fp8.transpose(torch.zeros(2, 256, dtype=torch.float8_e4m3fn), True)


def merges_with_garbage(binary):
    """How many conversions to FP8 fill the other half of their register from no other conversion.

    That is the sign of the fault in ptxas which `fp8_blocks._cast_in_ptx` avoids.
    """
    if "cvt.rn.satfinite" not in binary.asm.get("ptx", ""):
        return 0
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name]
        code = subprocess.check_output(dump, text=True)
    count, written_by = 0, {"RZ": "F2FP"}
    for operation, target, rest in re.findall(r"\s([A-Z][\w.]*) (R\d+)([^;]*);", code):
        if re.match(r"F2FP.*E[45]M[23]\.F32\.PACK_AB_MERGE_C", operation):
            merged = re.findall(r"R[\dZ]+", rest)[-1]
            count += not written_by.get(merged, "").startswith("F2FP")
        written_by[target] = operation
    return count


def build(name, target, chip):
    def compile_only(config, programs, device, tensors, strides, scalars):
        dtypes = [launch.type_of(tensor) for tensor in tensors]
        binary = launch.compile_variant(
            launch.Variant(config, dtypes, True, len(strides), 8), target
        )
        built = {"chip": name, "kernel": config.kernel.__name__, "tile": config.tile}
        built["merges_with_garbage"] = merges_with_garbage(binary)
        print(json.dumps(built | {"shared": binary.metadata.shared, "limit": chip.shared_bytes}))

    for module in MODULES:
        for attribute, value in list(vars(module).items()):
            if hasattr(value, "cache_clear"):
                value.cache_clear()
            if attribute in ("launch", "chip"):
                setattr(
                    module, attribute, compile_only if attribute == "launch" else lambda _: chip
                )
    call_everything()
    call_experts()
    if name == "sm_90":
        call_rare_variants()
        call_experts(main_grad=True)
        call_fp8([False, True])
    elif name == "sm_100":
        call_fp8([True])


if __name__ == "__main__":
    for name, module in list(sys.modules.items()):
        if name.startswith("tpnorm.") and hasattr(module, "uses_triton"):
            module.uses_triton = lambda *_: True
    kernels = {name for module in MODULES for name in vars(module) if name.endswith("_kernel")}
    print(json.dumps(sorted(kernels)))
    for name, (target, chip) in CHIPS.items():
        build(name, target, chip)
