"""Patched Hugging Face models against unpatched ones."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests import builders
from tests.ops.accuracy import BF16, DEVICE, F32, assert_identical, randn
from tests.parity import assert_same
from tpnorm.compat.transformers import LlamaRMSNorm, patch

transformers = pytest.importorskip("transformers")

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"]
FAMILIES += ["olmo2", "phi3", "smollm3", "granite"]


@pytest.fixture(autouse=True)
def _without_the_interpreter(monkeypatch):
    """It is slow on whole models, and cannot round to bf16."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")


def build(family, **fields):
    model = (
        builders.peer(
            family,
            vocab_size=50,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=16,
            rms_norm_eps=1e-3,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            **fields,
        )
        .to(DEVICE)
        .train()
    )
    return model


def ids():
    return torch.arange(3, 17, device=DEVICE).view(2, 7)


def results(model):
    output = model(ids(), labels=ids())
    output.loss.backward()
    return output.logits, {name: p.grad for name, p in model.named_parameters()}


def classes(model):
    return [type(module) for module in model.modules()]


def fused_names(model):
    return {n for n, m in model.named_modules() if type(m).__module__.startswith("tpnorm")}


@pytest.mark.parametrize(
    ("family", "fields"),
    [(family, {}) for family in FAMILIES]
    + [("llama", {"hidden_act": act, "mlp_bias": True}) for act in ("gelu", "gelu_new", "swish")],
)
def test_logits_and_gradients(family, fields):
    model = build(family, **fields)
    exact = copy.deepcopy(model).double()
    wanted = {name for name, _ in model.named_modules() if name.endswith(("norm", "mlp"))}
    assert fused_names(patch(model)) == wanted
    for got, want in zip(results(model), results(exact), strict=True):
        assert_same(got, want, 3e-5)  # the rounding of a whole model, attention included


@pytest.mark.parametrize("family", ["llama", "gemma", "olmo2", "phi3"])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, F32), (F32, BF16)], ids=str)
def test_each_family_keeps_its_rounding(family, dtypes):
    """The other order of rounding changes a quarter of the elements."""
    norm, x = build(family).model.norm.to(dtypes[1]), randn(64, 32, dtype=dtypes[0])
    want, got = norm(x), patch(norm)(x)
    assert got.dtype == want.dtype
    assert torch.isclose(got, want, rtol=1e-5, atol=0).float().mean() > 0.99


def test_only_the_instance_changes():
    model, other = build("qwen3"), build("qwen3")
    forwards = {kind: kind.forward for kind in classes(other)}
    parameters, keys, calls = list(model.parameters()), list(model.state_dict()), []
    model.model.norm.register_forward_hook(lambda *_: calls.append("norm"))
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append("up"))
    assert patch(patch(model)) is model
    model(ids())
    assert calls == ["up", "norm"]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert not fused_names(other) and all(kind.forward is f for kind, f in forwards.items())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_copies_and_saved_models(family, tmp_path):
    model = patch(build(family))
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    want = model(ids()).logits
    model.save_pretrained(tmp_path)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    for twin in twins:
        assert classes(twin) == classes(model)
        assert_identical(twin(ids()).logits, want)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert not fused_names(loaded)
    assert_same(loaded(ids()).logits, want)


@pytest.mark.parametrize(("family", "start"), [("llama", 1), ("gemma", 0), ("olmo2", 1)])
def test_transformers_still_initialises_the_norms(family, start):
    model = patch(build(family))
    model._init_weights(model.model.norm)
    assert (model.model.norm.weight == start).all()


def test_refusals_change_nothing():
    subclassed, hooked = build("llama"), build("llama")
    stock = type(subclassed.model.norm)
    clamped = {"forward": lambda norm, x: stock.forward(norm, x).clamp(max=1e4)}
    subclassed.model.norm.__class__ = type("Mine", (stock,), clamped)
    hooked.model.norm.forward = lambda x: x
    for model, message in [
        (subclassed, r"model\.norm is an unknown norm"),
        (hooked, r"model\.norm has had its forward replaced"),
        (build("llama", hidden_act="relu"), "mlp is an unknown .* SiLU or GELU"),
        (build("phi3", hidden_act="relu"), "mlp is an unknown .* SiLU or GELU"),
        (nn.Linear(2, 2), "no norm or MLP"),
    ]:
        with pytest.raises(ValueError, match=message):
            patch(model)
        assert not fused_names(model)
    with pytest.raises(TypeError, match=r"^model must be"):
        patch("llama")


def test_llama_rms_norm_loads_transformers_weights():
    theirs, ours, x = build("llama").model.norm, LlamaRMSNorm(32, 1e-3).to(DEVICE), randn(5, 32)
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours(x), theirs(x))


@pytest.mark.parametrize(("family", "name"), [("llama", "act_fn"), ("phi3", "activation_fn")])
@pytest.mark.parametrize(
    "change",
    [
        lambda mlp, name: getattr(mlp, name).register_forward_hook(lambda _, args, out: out * 3),
        lambda mlp, name: setattr(mlp, name, nn.ReLU()),
        lambda mlp, name: setattr(getattr(mlp, name), "forward", torch.tanh),
    ],
)
def test_an_activation_that_is_hooked_or_replaced_still_runs(family, name, change):
    stock, x = build(family).model.layers[0].mlp, randn(3, 32)
    patched = patch(copy.deepcopy(stock))
    change(stock, name)
    change(patched, name)
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_same(patched(x), stock(x))


@pytest.mark.parametrize("family", ["gemma", "olmo2", "phi3"])
@pytest.mark.slow
def test_a_patched_mlp_and_norm_compile_whole(family):
    layer, x = patch(build(family)).model.layers[0], randn(3, 32)
    both = nn.Sequential(layer.post_attention_layernorm, LlamaRMSNorm(32).to(DEVICE), layer.mlp)
    assert_same(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))
