"""Models with code that tpnorm has never seen are right, or are refused."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import tpnorm
from tests.parallelize.compare import assert_same_results, packed, pair, small, tiny_batch
from tests.parity import DEVICE, assert_same, tp_group
from tpnorm.hf.parallelize.plan import make_plan


def _mlp(module, x, inner):
    return module.down_proj(inner(F.silu(module.gate_proj(x)) * module.up_proj(x)))


def _stashing(module, x):
    def inner(features):
        module.penalty = features.square().mean()
        return features

    return _mlp(module, x, inner)


def _shifted_tokens(layer, x, **options):
    x = x + x.roll(1, 1) * layer.extra
    x[:, 0] *= 2
    return type(layer).__base__.forward(layer, x, **options)


def _reaching_in(layer, x, **options):
    attention = layer.self_attn
    penalty = attention.q_norm.weight.square().sum() * attention.num_key_value_groups
    features = layer.mlp.gate_proj(x).mean(-1, keepdim=True) + layer.mlp.down_proj.weight[3, 5]
    return type(layer).__base__.forward(layer, x, **options) + features * penalty


def _mixed_heads(attention, **options):
    hook = attention.o_proj.register_forward_pre_hook(lambda _, args: args[0].roll(8, -1))
    with hook:
        return type(attention).__base__.forward(attention, **options)


# The part of a layer that changes, its forward, and whether it can still be split.
CHANGES = {
    "across features": ("mlp", lambda m, x: _mlp(m, x, lambda h: h.softmax(-1)), False),
    "only in training": (
        "mlp",
        lambda m, x: _mlp(m, x, lambda h: h - m.training * h.mean()),
        False,
    ),
    "input used inside": ("mlp", lambda m, x: _mlp(m, x, lambda h: h * x[..., :1]), False),
    "kept for later": ("mlp", _stashing, False),
    "a scale inside": ("mlp", lambda m, x: _mlp(m, x, lambda h: h * m.extra), True),
    "a scale outside": ("mlp", lambda m, x: _mlp(m, x * x, lambda h: h) * m.extra + x, True),
    "a scale for other inputs": (
        "mlp",
        lambda m, x: _mlp(m, x, lambda h: h * m.extra if len(x) > 2 else h),
        False,
    ),
    "a rare clamp": ("mlp", lambda m, x: _mlp(m, x, lambda h: h.clamp(max=100)), True),
    "a half gradient": ("mlp", lambda m, x: _mlp(m, x, lambda h: (h + h.detach()) / 2), True),
    "mixed heads": ("self_attn", _mixed_heads, False),
    "another norm": ("input_layernorm", lambda m, x: F.normalize(x, p=1, dim=-1) * m.weight, True),
    "reaching in": ("", _reaching_in, True),
    "shifted tokens": ("", _shifted_tokens, True),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_gives_the_plain_results(change):
    name, forward, can_split = CHANGES[change]
    model = small("qwen3", num_hidden_layers=1, num_key_value_heads=1).train()
    model.model.layers[0].mlp.up_proj.weight.data *= 300  # so that the clamp matters
    module = model.model.layers[0].get_submodule(name)
    module.__class__ = type("Changed", (type(module),), {"forward": forward})
    if change.startswith("a scale") or change == "shifted tokens":
        module.extra = nn.Parameter(torch.tensor(0.5))
    plain, parallel = pair(model, "group")
    assert list(parallel.whole_sublayers) == ([] if can_split else [f"model.layers.0.{name}"])
    assert_same_results(parallel, plain)


def test_a_wrong_cut_brings_no_empty_tensor_to_a_kernel():
    """Phi-3 slices by its config's heads. With no KV heads, torch 2.11's SDPA divides by zero."""
    heads = set()

    class Note(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention:
                heads.add(args[1].shape[1])
            return func(*args, **(kwargs or {}))

    model = small("phi3", num_hidden_layers=1, sliding_window=None)
    with Note():
        plan = make_plan(model, {}, 2, torch.device("cpu"))
    assert not plan.whole and min(heads) == 1


@pytest.mark.ranks(2)
def test_whole_sublayers_are_reported():
    model = small(num_attention_heads=1, num_key_value_heads=1)
    expected = pytest.warns(UserWarning, match=r"layers\.0\.self_attn and 1 more \(it has 1 heads")
    with expected if dist.get_rank() == 0 else torch.enable_grad():
        tpnorm.parallelize(model, tp_group("mesh"))


@pytest.mark.ranks(2)
def test_refusals_change_nothing():
    broken, writing, differing = small(), small(), small(intermediate_size=48 + 2 * dist.get_rank())
    if dist.get_rank():
        broken.model.norm.forward = lambda x: x.no_such_method()
    writing.model.norm.register_forward_hook(lambda norm, *_: setattr(norm, "weight", None))
    for model, message in [
        (broken, "left it as it was.*no_such_method"),
        (writing, "left it as it was"),
        (small("big_bird"), r"changes bert.*attention\.self"),  # for one that takes short inputs
        (differing, "different models"),
    ]:
        before = copy.deepcopy(model)
        with pytest.raises(ValueError, match=message):
            tpnorm.parallelize(model, tp_group("mesh"))
        assert_same(model.state_dict(), before.state_dict(), 0)
        assert [vars(m).keys() for m in model.modules()] == [
            vars(m).keys() for m in before.modules()
        ]
    with pytest.raises(ValueError, match="meta device"):
        tpnorm.parallelize(small().to("meta"), tp_group("mesh"))
    with pytest.raises(TypeError, match="PreTrainedModel"):
        tpnorm.parallelize(nn.Linear(2, 2), tp_group("mesh"))

    _, model = pair(small())
    with pytest.raises(ValueError, match="parallelized already"):
        tpnorm.parallelize(model, tp_group("mesh"))
    ids = tiny_batch(DEVICE)["input_ids"]
    with pytest.raises(ValueError, match="input_ids"):
        model(ids + dist.get_rank() * (ids < 100))
    with pytest.raises(ValueError, match="input_ids must be from 0 to 130"):
        model(ids + 131)
    model.model.layers[0].mlp.up_proj = nn.Linear(32, 48)
    with pytest.raises(ValueError, match="up_proj is split over the ranks, but was replaced"):
        model(ids)


@pytest.mark.ranks(2)
def test_packed_documents_that_would_leak_are_refused():
    plain, model = pair(small("qwen3_5_text", layer_types=["linear_attention", "full_attention"]))
    batch = packed()
    for call in (model, model.model):
        with pytest.raises(ValueError, match="GatedDeltaNet would let each see"):
            call(input_ids=batch["input_ids"], position_ids=batch["position_ids"])
    padded = {name: tensor.flip(1) for name, tensor in tiny_batch(DEVICE).items()}
    padded["position_ids"] = (padded["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_same_results(model, plain, padded)


def _only_in_16_bits(module, x):
    if x.dtype is torch.float32:
        raise RuntimeError("this kernel takes no float32")
    return _mlp(module, x, lambda h: h)


@pytest.mark.parametrize(
    "forward",
    [CHANGES["a rare clamp"][1], CHANGES["across features"][1], _stashing, _only_in_16_bits],
    ids=["split", "no exact cut", "refused in its run", "tried again"],
)
def test_the_trial_frees_each_run_without_a_garbage_collection(forward, monkeypatch):
    def activations():
        return {id(t) for t in gc.get_objects() if type(t) is torch.Tensor and t.dim() == 3}

    as_on_a_gpu = [torch.float32, torch.bfloat16]
    monkeypatch.setattr("tpnorm.hf.parallelize.plan._trial_dtypes", lambda _: as_on_a_gpu)
    model = small()
    mlp = model.model.layers[0].mlp
    mlp.__class__ = type("Changed", (type(mlp),), {"forward": forward})
    gc.collect()
    gc.disable()
    try:
        before = activations()
        make_plan(model, {}, ranks=2, device=torch.empty(0, device=DEVICE).device)
        assert activations() <= before
    finally:
        gc.enable()
