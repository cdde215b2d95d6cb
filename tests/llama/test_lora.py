"""LoRA against PEFT, and against one process."""

import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests.builders import load_peer
from tests.fp8.test_ranks import WHOLE_MODEL
from tests.interleave import models
from tests.layers.test_any_group_size import ODD
from tests.llama.peers import batch
from tests.parity import (
    DEVICE,
    assert_replicated,
    assert_same,
    count,
    grid,
    randn,
    recording,
    saved_bytes,
    tp_group,
)
from tpnorm import Llama
from tpnorm.graphs.training_state import ModuleState
from tpnorm.hf import hub

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")
WEIGHTS = "adapter_model.safetensors"


def _peft_adapter(folder, out, **settings):
    """Saves a random adapter, and its gradients under the same names. Returns logits."""
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", **settings}
    peer = peft.get_peft_model(
        load_peer(folder), peft.LoraConfig(init_lora_weights=False, **settings)
    )
    peer.save_pretrained(out)
    ids, rest = batch(259)
    peer(ids, **rest).loss.backward()
    grads = {
        n.replace(".default", ""): p.grad for n, p in peer.named_parameters() if p.requires_grad
    }
    torch.save({"logits": peer(ids).logits.detach(), "grads": grads}, out / "record.pt")


ADAPTERS = {
    "all": ("gemma-3-1b", {}),
    "some": ("smollm3", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True}),
    "one layer": (
        "olmo-2-32b",
        {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": 1},
    ),
    "fused": ("phi-4-mini", {}),
}


@pytest.fixture(scope="session")
def adapters(published, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for name, (base, settings) in ADAPTERS.items():
        _peft_adapter(published / base, root / name, **settings)
    return root


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(("world", "kind"), [(1, "none"), (2, "mesh"), (3, "group"), (4, "group")])
def test_logits_and_gradients_are_pefts(world, kind, published, adapters, tmp_path):
    for name, (base, _) in ADAPTERS.items():
        want = torch.load(adapters / name / "record.pt", DEVICE)
        model = Llama.from_pretrained(published / base, tp_group=tp_group(kind), device=DEVICE)
        model.load_adapter(adapters / name)
        ids, rest = batch(259, DEVICE)
        assert_same(model(ids).logits, want["logits"], 2e-5)
        model(ids, **rest).loss.backward()
        with torch.no_grad():  # so that saving gives the gradients PEFT's names
            for parameter in model.parameters():
                assert (parameter.grad is not None) == parameter.requires_grad
                if parameter.requires_grad:
                    parameter.copy_(parameter.grad)
        model.save_adapter(tmp_path / name)
        assert_same(safetensors.load_file(tmp_path / name / WEIGHTS, DEVICE), want["grads"], 5e-5)


@pytest.mark.parametrize(
    ("base", "targets"),
    [
        ("smollm3", "all-linear"),
        ("phi-4-mini", ["qkv_proj"]),
        ("gemma-3-27b", ["v_proj", "gate_up"]),
        ("olmo-2-32b", r".*\.1\..*(q|o)_proj"),
    ],
)
def test_peft_loads_the_adapter_and_transformers_the_merged_model(
    base, targets, published, tmp_path
):
    model, ids = Llama.from_pretrained(published / base), batch(259)[0]
    before = model(ids).logits
    tpnorm.add_lora(model, rank=3, alpha=5, targets=targets)
    assert_same(model(ids).logits, before, 1e-6)
    _randomise_adapters(model)
    want = model(ids).logits
    assert (want - before).norm() > 0.01 * before.norm()
    model.save_adapter(tmp_path / "adapter")
    peer = peft.PeftModel.from_pretrained(load_peer(published / base), tmp_path / "adapter")
    assert peer.peft_config["default"].base_model_name_or_path == str(published / base)
    assert_same(peer(ids).logits, want, 2e-5)

    with pytest.raises(ValueError, match="has an adapter: call save_adapter, or merge_lora"):
        model.save_pretrained(tmp_path / "merged")
    tpnorm.merge_lora(model)
    model.save_pretrained(tmp_path / "merged")
    assert_same(load_peer(tmp_path / "merged")(ids).logits, want, 2e-5)


def test_pairs_on_a_vision_tower_are_left_out_as_the_tower_is(published, tmp_path):
    _peft_adapter(published / "gemma-3-27b", tmp_path, target_modules=["q_proj"])
    assert any("vision_tower" in key for key in safetensors.load_file(tmp_path / WEIGHTS))
    model = Llama.from_pretrained(published / "gemma-3-27b")
    model.load_adapter(tmp_path)
    assert_same(model(batch(259)[0]).logits, torch.load(tmp_path / "record.pt")["logits"], 2e-5)


@pytest.mark.parametrize("base", ["smollm3", "olmo-2-32b", "gemma-3-27b"])
def test_embeddings_in_an_adapter_must_be_the_bases(base, published, tmp_path):
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    peer, ids = peft.get_peft_model(load_peer(published / base), settings), batch(259)[0]
    peer.save_pretrained(tmp_path, save_embedding_layers=True)
    Llama.from_pretrained(published / base, dtype=torch.bfloat16).load_adapter(tmp_path)
    model = Llama.from_pretrained(published / base)
    model.load_adapter(tmp_path)
    assert_same(model(ids).logits, peer(ids).logits, 2e-5)
    peer.get_output_embeddings().weight[-1, -1] += 0.1
    peer.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(ValueError, match="differs from the model's"):
        model.load_adapter(tmp_path)


def test_an_adapter_and_a_model_never_share_a_folder(published, tmp_path):
    model, ids = Llama.from_pretrained(published / "smollm3"), batch(259)[0]
    tpnorm.add_lora(model, rank=2, alpha=2)
    _randomise_adapters(model)
    model.save_adapter(tmp_path)
    tpnorm.merge_lora(model)
    model.save_pretrained(tmp_path)
    assert_same(load_peer(tmp_path)(ids).logits, model(ids).logits, 2e-5)
    assert (tmp_path / "replaced-1" / WEIGHTS).exists()
    tpnorm.add_lora(model, rank=2, alpha=2)
    with pytest.raises(ValueError, match="holds a model"):
        model.save_adapter(tmp_path)


def _named_base(folder):
    return json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", [None, "weight", "config"])
def test_an_adapter_names_only_the_base_that_it_was_trained_on(change, published, tmp_path):
    overrides = {"rope_theta": 7.0} if change == "config" else {"residual_dropout": 0.1}
    model = Llama.from_pretrained(published / "smollm3", overrides=overrides, device=DEVICE)
    if change == "weight":
        model.embedding.weight.data[-1, -1] += 0.1
    tpnorm.add_lora(model.bfloat16(), rank=2, alpha=2)
    fully_shard(model, mesh=grid(2)["dp"])
    model.save_adapter(tmp_path)
    assert _named_base(tmp_path) == (None if change else str(published / "smollm3"))


def _randomise_adapters(model):
    torch.manual_seed(3)
    state = tpnorm.full_state_dict(model)
    random = {n: 0.1 * torch.randn_like(t) for n, t in state.items() if n.endswith("adapter.b")}
    tpnorm.load_full_state_dict(model, state | random)


def _adapted(group, config=(), layers=2, **options):
    model = models.llama(group, layers, config, **options)
    tpnorm.add_lora(model, rank=4, alpha=8)
    _randomise_adapters(model)
    return model


@pytest.mark.ranks(2)
def test_initial_values_are_those_of_one_process_and_equal_under_any_seeds():
    whole, sharded = _adapted(None), _adapted(tp_group("mesh"))
    assert_same(tpnorm.full_state_dict(sharded), tpnorm.full_state_dict(whole), 0)
    a = whole.layers[0].mlp.sublayer.down.lora.a
    assert 0.9 * 128**-0.5 < a.abs().max() <= 128**-0.5

    linear = tpnorm.RowParallelLinear(8, 8, tp_group=tp_group("group"), device=DEVICE)
    torch.manual_seed(torch.distributed.get_rank())
    tpnorm.add_lora(linear, rank=2, alpha=2)
    assert_replicated(linear.lora.a)
    with pytest.raises(ValueError, match="call add_lora before DDP or FSDP2"):
        tpnorm.add_lora(DistributedDataParallel(models.llama(None, 1)), rank=2, alpha=2)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "config", "options"),
    [
        (2, (), {"seq_dim": 1}),
        (2, (), {"sequence_parallel": False}),
        (2, ODD, {"interleave": True}),
        (4, ODD, {"main_grad": True}),
        (2, (), {"fp8": True}),
        (2, (), {"fp8": True, "interleave": True}),
        pytest.param(2, (), {"overlap": True}, marks=pytest.mark.gpu),
    ],
)
def test_with_the_other_options(world, config, options):
    fp8 = options.get("fp8", False)
    want = models.step(_adapted(None, config, fp8=fp8), models.batch(3))
    model = _adapted(tp_group("group"), config, **options)
    assert_same(models.step(model, models.batch(3)), want, WHOLE_MODEL if fp8 else 1e-5)
    if fp8:
        plain = models.step(_adapted(None, config), models.batch(3))
        assert plain["loss"] != want["loss"]
        assert_same(want, plain, 0.5)
    before = model.eval()(**models.batch(3)).loss
    tpnorm.merge_lora(model)
    assert_same(model(**models.batch(3)).loss, before, 0.02 if fp8 else 1e-5)


@pytest.mark.ranks(2, interpret=True)
def test_blocks_of_your_own():
    def build(group):
        options = {"tp_group": group, "device": DEVICE}
        block = nn.Sequential(
            tpnorm.ParallelMLP(16, 24, **options),
            tpnorm.ColumnParallelLinear(16, 16, parts=2, gather_output=True, **options),
        )
        tpnorm.add_lora(block, rank=2, alpha=3, targets=["up_proj", "down", "1.1"])
        return block

    tpnorm.testing.assert_gradient_parity(build, randn(4, 2, 16))


@pytest.mark.ranks(4)
def test_fsdp2_and_checkpointing_on_frozen_bfloat16(published, tmp_path):
    def prepare(model):
        tpnorm.add_lora(model, rank=4, alpha=8)
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        for layer in model.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=grid(2)["dp"], mp_policy=policy)

    load = partial(
        Llama.from_pretrained, published / "smollm3", dtype=torch.bfloat16, device=DEVICE
    )
    torch.manual_seed(0)
    sharded = load(tp_group=tp_group("mesh", dp=2), prepare=prepare)
    torch.manual_seed(0)
    whole = load()
    tpnorm.add_lora(whole, rank=4, alpha=8)
    assert_same(tpnorm.full_state_dict(sharded), tpnorm.full_state_dict(whole), 0)
    _randomise_adapters(sharded)
    sharded.save_adapter(tmp_path)
    assert _named_base(tmp_path) == str(published / "smollm3")
    whole.load_adapter(tmp_path)
    assert_same(models.step(sharded, models.batch(2)), models.step(whole, models.batch(2)), 0.1)
    assert {(p.dtype, p.requires_grad) for p in sharded.parameters()} == {
        (torch.bfloat16, False),
        (torch.float32, True),
    }
    for model in (sharded, whole):
        tpnorm.merge_lora(model)
    assert_same(tpnorm.full_state_dict(sharded), tpnorm.full_state_dict(whole), 1e-3)
    assert_same(sharded(**models.batch(2)).loss, whole(**models.batch(2)).loss, 0.01)


@pytest.mark.ranks(2)
def test_it_gathers_and_saves_no_more_than_full_training():
    found = []
    for model in (models.llama(tp_group("group")), _adapted(tp_group("group"))):
        tpnorm.coalesce_grad_reduce(model)
        sizes = []
        for length in (32, 64):
            with recording() as events, saved_bytes(model) as saved:
                model(**models.batch(2, length)).loss.backward()
            sizes.append(sum(saved.values()))
        found.append((count(events, "allgather"), count(events, "allreduce"), sizes[1] - sizes[0]))
    (gathers, all_reduces, activations), adapted = found
    assert adapted[0] <= gathers and adapted[1] == all_reduces and adapted[2] <= activations


@pytest.mark.parametrize("kind", [tpnorm.ColumnParallelLinear, tpnorm.RowParallelLinear])
@pytest.mark.parametrize("needs_dx", [False, True])
def test_backward_multiplies_by_b_once_and_may_repeat(kind, needs_dx):
    linear, x = kind(8, 12, bias=False, device=DEVICE), randn(5, 8).requires_grad_(needs_dx)
    tpnorm.add_lora(linear, rank=2, alpha=3)
    a, b = linear.lora.a, nn.init.normal_(linear.lora.b)
    leaves, out = [a, b, x][: 2 + needs_dx], linear(x)
    for upstream in randn(2, 5, 12):
        with recording() as events:
            got = torch.autograd.grad(out, leaves, upstream, retain_graph=True)
        want = torch.autograd.grad(x @ (linear.weight + 1.5 * b @ a).T, leaves, upstream)
        assert_same(dict(enumerate(got)), dict(enumerate(want)))
        assert count(events, "product") == 4 + 2 * needs_dx  # the base's dgrad, and the adapter's


def test_a_merge_that_would_change_the_results_is_refused():
    embedding = tpnorm.VocabParallelEmbedding(8, 4)
    model = nn.Sequential(embedding, *(tpnorm.ColumnParallelLinear(4, n) for n in (4, 8)))
    model[2].weight = embedding.weight
    tpnorm.add_lora(model, rank=2, alpha=2)
    with pytest.raises(ValueError, match="weight of 2 is tied"):
        tpnorm.merge_lora(model)
    parametrize.register_parametrization(model[2], "weight", nn.Tanh())
    with pytest.raises(ValueError, match="weight of 2 is computed"):
        tpnorm.merge_lora(model)
    assert model[1].lora is not None


@pytest.mark.parametrize("change", ["merge", "in place"])
def test_a_frozen_weight_that_changes_before_backward_is_refused(change):
    linear = tpnorm.ColumnParallelLinear(4, 4, device=DEVICE)
    tpnorm.add_lora(linear, rank=2, alpha=2)
    out = linear(randn(3, 4).requires_grad_())
    tpnorm.merge_lora(linear) if change == "merge" else linear.weight.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place before backward"):
        out.sum().backward()


@pytest.mark.slow
def test_an_eager_forward_may_have_a_compiled_backward():
    torch.compiler.reset()
    linear, x = tpnorm.ColumnParallelLinear(4, 4, device=DEVICE), randn(3, 4).requires_grad_()
    tpnorm.add_lora(linear, rank=2, alpha=2)
    nn.init.normal_(linear.lora.b)
    upstream, eager = randn(3, 4), torch.compiler.disable(linear)
    torch.compile(lambda: eager(x).backward(upstream), backend="aot_eager")()
    assert_same(x.grad, upstream @ (linear.weight + linear.lora.b @ linear.lora.a))


def test_a_graph_notices_adapters_that_come_and_go():
    model = nn.Sequential(tpnorm.ColumnParallelLinear(4, 4, device=DEVICE)).requires_grad_(False)
    for change in (partial(tpnorm.add_lora, rank=2, alpha=2), tpnorm.merge_lora):
        captured = ModuleState(model[0].weight.device, trained=[])
        change(model)
        assert captured.changed_module() is model[0]
    tpnorm.add_lora(model, rank=2, alpha=2)
    captured = ModuleState(model[0].weight.device, trained=[])
    for _ in range(50):  # some adapter gets the address of the one that was captured
        tpnorm.merge_lora(model)
        tpnorm.add_lora(model, rank=2, alpha=2)
        assert captured.changed_module() is model[0]


def test_an_adapter_names_the_revision_of_its_base(published, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "resolve", lambda *_, **__: published / "smollm3")
    model = Llama.from_pretrained("some/model", revision="v2")
    tpnorm.add_lora(model, rank=2, alpha=2)
    model.save_adapter(tmp_path)
    config = peft.PeftConfig.from_pretrained(tmp_path)
    assert (config.base_model_name_or_path, config.revision) == ("some/model", "v2")


def test_an_adapter_on_merged_weights_names_no_base(published, tmp_path):
    model = Llama.from_pretrained(published / "phi-4-mini")
    tpnorm.add_lora(model.layers[0], rank=2, alpha=2)
    model.requires_grad_(False)
    with pytest.raises(ValueError, match=r"PEFT has one pair for .*\.0\.self_attn\.qkv_proj"):
        model.save_adapter(tmp_path)
    _randomise_adapters(model)
    tpnorm.merge_lora(model)
    tpnorm.add_lora(model, rank=2, alpha=2)
    model.save_adapter(tmp_path)
    assert peft.PeftConfig.from_pretrained(tmp_path).base_model_name_or_path is None
    model.load_pretrained(published / "phi-4-mini", base_name="some/model")
    model.save_adapter(tmp_path)
    assert peft.PeftConfig.from_pretrained(tmp_path).base_model_name_or_path == "some/model"


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_compiled():
    torch.compiler.reset()
    model = _adapted(tp_group("mesh"), {"residual_dropout": 0.0}, layers=1)
    want = models.step(model, models.batch(2))
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(models.step(model, models.batch(2)), want)


@pytest.mark.gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize("fp8", [False, True])
def test_in_a_graph(fp8):
    found = []
    for wrap in (lambda fn: fn, tpnorm.graph_step):
        model = _adapted(tp_group("group"), fp8=fp8)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        replay = wrap(lambda model=model, **inputs: model(**inputs).loss.backward())
        torch.manual_seed(1)
        for _ in range(4):
            replay(**models.batch(2))
            optimizer.step()
            optimizer.zero_grad()
        found.append(tpnorm.full_state_dict(model))
    assert_same(*found)


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"lora_dropout": 0.05},
        {"bias": "all"},
        {"rank_pattern": {"q_proj": 2}},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"a_later_setting": 1},
        {"r": 5},
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ".*attn.*"},
        {"exclude_modules": ["1.mlp.up_proj"]},
        {"layers_to_transform": 0},
    ],
    ids=str,
)
def test_a_setting_that_we_lack_is_refused_by_name(setting, published, adapters, tmp_path):
    fields = json.loads((adapters / "some/adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(fields | setting), "utf-8-sig")
    (tmp_path / WEIGHTS).write_bytes((adapters / "some" / WEIGHTS).read_bytes())
    model, (name,) = Llama.from_pretrained(published / "smollm3"), setting
    with pytest.raises(ValueError, match=f"{name}(=| must)"):
        model.load_adapter(tmp_path)
    assert all(parameter.requires_grad for parameter in model.parameters())
    model.load_adapter(tmp_path, overrides={name: fields.get(name)})


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_that_would_lose_the_gradients_is_refused():
    model = _adapted(None)
    model.layers[0].forward = partial(checkpoint, model.layers[0].forward, use_reentrant=True)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        model(**models.batch(1))


def test_mistakes(tmp_path):
    model = models.llama(None)
    with pytest.raises(ValueError, match="'lm_head' names no parallel linear: there are q_proj"):
        tpnorm.add_lora(model, rank=2, alpha=2, targets=["q_proj", "lm_head"])
    with pytest.raises(ValueError, match="no adapter to save"):
        model.save_adapter(tmp_path)
    tpnorm.add_lora(model, rank=2, alpha=2)
    with pytest.raises(ValueError, match="has an adapter already"):
        tpnorm.add_lora(model, rank=2, alpha=2)
    model.save_adapter(tmp_path)
    with pytest.raises(ValueError, match="has r=2, but the model's adapter has rank 4"):
        _adapted(None).load_adapter(tmp_path)
    other = models.llama(None)
    for layer, alpha in zip(other.layers, (2, 3), strict=True):
        tpnorm.add_lora(layer, rank=2, alpha=alpha)
    with pytest.raises(ValueError, match="needs alpha=2, but the model's adapter has 3"):
        other.load_adapter(tmp_path)
    model.requires_grad_(True)
    with pytest.raises(ValueError, match="trains too, and an adapter would lose that"):
        model.save_adapter(tmp_path)
    with pytest.raises(ValueError, match="weight under an adapter must stay frozen"):
        model(**models.batch(1))
