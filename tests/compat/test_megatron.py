"""Against Megatron-Core itself. Only the ranks import it, which takes seconds."""

import functools
import importlib.util
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tpnorm
from tests.parity import DEVICE, assert_replicated, assert_same, grid, own, randn
from tpnorm.compat.megatron import Norm

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs Megatron-Core"),
    pytest.mark.ranks(2),
]

SEQ, BATCH, HIDDEN, HEADS, EPS = 8, 2, 64, 4, 1e-3


@functools.cache
def start_megatron():
    """Its dozens of groups each hold one rank or both, so two communicators serve them all."""
    from megatron.core import parallel_state

    groups = {1: grid().get_group("dp"), 2: dist.group.WORLD}
    with mock.patch.object(parallel_state, "create_group", lambda r, **_: groups[len(r)]):
        parallel_state.initialize_model_parallel(2, create_gloo_process_groups=False)


def configure(**fields):
    from megatron.core.transformer import TransformerConfig

    start_megatron()
    return TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        layernorm_epsilon=EPS,
        tensor_model_parallel_size=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        gradient_accumulation_fusion=False,
        **fields,
    )


def buffers_on_our_device():
    """Megatron allocates on `torch.cuda.current_device()`."""
    if DEVICE == "cuda":
        return nullcontext()
    return mock.patch.object(torch.cuda, "current_device", lambda: "cpu")


def shard(whole, parameter):
    split = getattr(parameter, "tensor_model_parallel", False)
    return own(whole, parameter.partition_dim) if split else whole


@torch.no_grad()
def randomise(module):
    """Load this rank's shards of random weights, and return the whole ones."""
    weights = {}
    for name, parameter in module.named_parameters():
        shape = list(parameter.shape)
        if getattr(parameter, "tensor_model_parallel", False):
            shape[parameter.partition_dim] *= 2
        weights[name] = randn(*shape) * (shape[1] ** -0.5 if len(shape) == 2 else 0.5)
        parameter.copy_(shard(weights[name], parameter))
    return weights


@pytest.mark.parametrize("split", [False, True])
def test_our_linears_match_megatrons(split):
    from megatron.core import tensor_parallel as peer

    common = {"config": configure(sequence_parallel=split), "init_method": None, "bias": True}
    row = {**common, "input_is_parallel": True, "skip_bias_add": False}
    with buffers_on_our_device():
        theirs = torch.nn.Sequential(
            peer.ColumnParallelLinear(HIDDEN, 96, **common), peer.RowParallelLinear(96, 32, **row)
        )
    place = {"tp_group": dist.group.WORLD, "sequence_parallel": split, "device": DEVICE}
    ours = torch.nn.Sequential(
        tpnorm.ColumnParallelLinear(HIDDEN, 96, **place), tpnorm.RowParallelLinear(96, 32, **place)
    )
    for linear, dim in zip(theirs, (0, 1), strict=True):  # set when Megatron initialises weights
        vars(linear.weight).update(tensor_model_parallel=True, partition_dim=dim)
    tpnorm.load_full_state_dict(ours, randomise(theirs))
    x, upstream = randn(SEQ, BATCH, HIDDEN), randn(SEQ, BATCH, 32)

    def run(pair, output):
        leaf = (own(x) if split else x).clone().requires_grad_()
        middle = output(pair[0](leaf))
        out = output(pair[1](middle.tanh()))
        out.backward(own(upstream) if split else upstream)
        grads = {name: p.grad for name, p in pair.named_parameters()}
        return {"middle": middle.detach(), "out": out.detach(), "x": leaf.grad, **grads}

    with buffers_on_our_device():
        want = run(theirs, lambda pair: pair[0])
    if split:  # Megatron leaves this sum to the end of the step
        dist.all_reduce(want["1.bias"])
    assert_same(run(ours, lambda out: out), want)


def test_checkpoints_see_one_replicated_copy():
    from megatron.core.transformer.utils import sharded_state_dict_default

    norm = Norm(config=configure(sequence_parallel=True), hidden_size=HIDDEN, eps=EPS)
    state = sharded_state_dict_default(norm, "norm.", ((0, 2, 3),), tp_group=dist.group.WORLD)
    assert list(state) == ["norm.weight", "norm.bias"]
    for entry, parameter in zip(state.values(), norm.parameters(), strict=True):
        assert entry.data is parameter  # the optimiser finds its state by this identity
        assert (entry.global_shape, entry.global_offset) == ((3, HIDDEN), (2, 0))
        assert entry.replica_id == (0, dist.get_rank(), 0)


def build_block(config):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import transformer_block

    spec = get_gpt_layer_local_spec(qk_layernorm=True)
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = Norm
    attention.q_layernorm = attention.k_layernorm = Norm
    specs = transformer_block.TransformerBlockSubmodules(layer_specs=[spec], layer_norm=Norm)
    return transformer_block.TransformerBlock(config, specs)


def plain_block(config, weights, x):
    """One layer and the final norm, unsharded."""

    def norm(name, x):
        normalise = F.rms_norm if config.normalization == "RMSNorm" else F.layer_norm
        scale = weights[f"{name}.weight"] + config.layernorm_zero_centered_gamma
        return normalise(x, x.shape[-1:], eps=EPS) * scale + weights.get(f"{name}.bias", 0)

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    attention, mlp = "layers.0.self_attention", "layers.0.mlp"
    qkv = linear(f"{attention}.linear_qkv", norm("layers.0.input_layernorm", x))
    q, k, v = qkv.unflatten(-1, (HEADS, 3, -1)).permute(3, 1, 2, 0, 4)
    q, k = norm(f"{attention}.q_layernorm", q), norm(f"{attention}.k_layernorm", k)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).permute(2, 0, 1, 3).flatten(2)
    x = x + linear(f"{attention}.linear_proj", mixed)
    inner = F.gelu(linear(f"{mlp}.linear_fc1", norm("layers.0.pre_mlp_layernorm", x)))
    return norm("final_layernorm", x + linear(f"{mlp}.linear_fc2", inner))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "zero", "split"),
    [("RMSNorm", False, True), ("LayerNorm", True, True), ("RMSNorm", True, False)],
)
def test_layer_gets_the_gradients_of_one_process(kind, zero, split):
    """Two micro-batches under Megatron's DDP and its own gradient finalisation."""
    from megatron.core import distributed, tensor_parallel

    config = configure(
        normalization=kind,
        layernorm_zero_centered_gamma=zero,
        sequence_parallel=split,
        qk_layernorm=True,
    )
    config.perform_initialization = True  # which is what marks the weights as sharded
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    block = build_block(config)
    assert sum(isinstance(module, Norm) for module in block.modules()) == 5
    torch.manual_seed(0)  # Megatron has seeded the ranks differently
    weights = {n: w.cpu().double().requires_grad_() for n, w in randomise(block).items()}
    ddp_config = distributed.DistributedDataParallelConfig()
    model = distributed.DistributedDataParallel(config, ddp_config, block)
    model.zero_grad_buffer()
    future = torch.ones(1, 1, SEQ, SEQ, dtype=torch.bool, device=DEVICE).triu(1)
    cut = own if split else lambda tensor: tensor
    for _ in range(2):
        x, upstream = randn(SEQ, BATCH, HIDDEN), randn(SEQ, BATCH, HIDDEN)
        leaf, exact = cut(x).clone().requires_grad_(), x.cpu().double().requires_grad_()
        out, want = model(leaf, attention_mask=future), plain_block(config, weights, exact)
        out.backward(cut(upstream))
        want.backward(upstream.cpu().double())
        assert_same(out.detach().cpu(), cut(want.detach()))
        assert_same(leaf.grad.cpu(), cut(exact.grad))
    distributed.finalize_model_grads([model])

    parameters = dict(block.named_parameters())
    for name, parameter in parameters.items():
        if "layernorm" in name:
            assert_replicated(parameter.main_grad)
    got = {name: p.main_grad.cpu() for name, p in parameters.items()}
    assert_same(got, {name: shard(weights[name].grad, p) for name, p in parameters.items()})
    assert "final_layernorm.weight" in block.sharded_state_dict()
