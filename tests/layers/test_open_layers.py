"""Users' own sublayers, and hooked, subclassed or wrapped children."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests.parity import (
    DEVICE,
    KINDS,
    assert_same,
    count,
    grid,
    own,
    randn,
    randomise,
    recording,
    run,
    saved_bytes,
    tp_group,
    twins,
)
from tests.reference import assert_matches
from tpnorm.testing import assert_gradient_parity

HIDDEN, FFN = 16, 24


class _Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


class _Checkpointed(_Wrapper):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


class _Subclass(tpnorm.ColumnParallelLinear):
    def forward(self, x):
        return super().forward(x)


class _OutputOnly(tpnorm.PreNorm):
    def forward(self, x):
        return torch.add(*super().forward(x, x.cos()))


def _block(group, kind, **options):
    place = {"tp_group": group, "device": DEVICE, **options}
    if kind == "mlp":
        sublayer = tpnorm.SwiGLUMLP(HIDDEN, FFN, bias=True, **place)
    else:
        sublayer = tpnorm.ParallelAttention(HIDDEN, 8, 4, qkv_bias=True, out_bias=True, **place)
    return _OutputOnly(tpnorm.AddLayerNorm(HIDDEN, dropout_p=0.1, **place), sublayer)


def _watch(block, how):
    """Change how the block's parts are called, and nothing of what they compute."""
    sublayer = block.sublayer
    for name, child in list(sublayer.named_children()):
        if how == "forward hook":
            child.register_forward_hook(lambda *_: None)
        elif how == "backward hook":
            child.register_full_backward_hook(lambda *_: None)
        elif how in ("wrapper", "checkpoint"):
            setattr(sublayer, name, (_Wrapper if how == "wrapper" else _Checkpointed)(child))
    if how == "whole sublayer":
        block.sublayer = _Wrapper(sublayer)
    if how == "norm hook":
        block.add_norm.register_forward_hook(lambda *_: None)


RECOMPUTING = ["forward hook", "backward hook", "wrapper", "whole sublayer"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sublayer", ["mlp", "attention"])
@pytest.mark.parametrize("how", [*RECOMPUTING, "checkpoint", "norm hook"])
def test_a_watched_child_gives_the_same_and_saves_no_more(kind, sublayer, how):
    plain, watched = (_block(tp_group(kind), sublayer) for _ in range(2))
    tpnorm.load_full_state_dict(watched, randomise(plain))
    _watch(watched, how)
    (x, upstream), results, saved = randn(2, 4, 2, HIDDEN), [], []
    for block in (plain, watched):
        with saved_bytes(block) as sizes, recording() as events:
            out, dx, grads = run(block, x, upstream)
        results.append((out, dx, {n.replace("inner.", ""): grad for n, grad in grads.items()}))
        saved.append((sum(sizes.values()), count(events, "reduce_scatter")))
    for want, got in zip(*results, strict=True):
        assert_same(got, want)
    if how in RECOMPUTING:
        assert saved[1] == saved[0]


@pytest.mark.ranks(2)
def test_children_see_their_true_inputs_and_gradients():
    block, seen = _block(tp_group("group"), "mlp").eval(), {}
    state, x = randomise(block), randn(6, HIDDEN)
    for name, child in block.sublayer.named_children():
        child.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[0]}))
    upstream = torch.randn_like(x)
    out = block(own(x))
    assert not any(vars(tensor) for tensor in seen.values())  # nothing outlives the call

    y = F.layer_norm(x + x.cos(), (HIDDEN,), state["add_norm.weight"], state["add_norm.bias"])
    y.requires_grad_()
    linear = {n: (state[f"sublayer.{n}.weight"], state[f"sublayer.{n}.bias"]) for n in seen}
    gate, up = F.linear(y, *linear["gate_up"]).chunk(2, -1)
    gated = F.silu(gate) * up
    want = torch.autograd.grad(F.linear(gated, *linear["down"]), [y, gated], upstream)
    got = torch.autograd.grad(out, [seen["gate_up"], seen["down"]], own(upstream))
    assert_same(seen["gate_up"], own(y))
    assert_same(seen["down"], own(gated, 1))
    assert_same(got[0], own(want[0]))
    assert_same(got[1], own(want[1], 1))


@pytest.mark.parametrize("change", [lambda x: x * 2, lambda x: x.mul_(2), lambda x: x.flip(0)])
def test_down_saves_an_input_that_a_hook_has_changed(change):
    mlp = tpnorm.SwiGLUMLP(HIDDEN, FFN, device=DEVICE)
    mlp.down.register_forward_pre_hook(lambda _, args: change(args[0]))

    def reference(x, p):
        gate, up = F.linear(x, p["gate_up.weight"]).chunk(2, -1)
        return F.linear(change(F.silu(gate) * up), p["down.weight"])

    assert_matches(mlp, reference, randn(6, HIDDEN))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sublayer", ["mlp", "attention"])
def test_a_child_may_be_replaced_by_a_subclass_with_parts(sublayer):
    plain, replaced = (_block(tp_group("group"), sublayer) for _ in range(2))
    name, parts = ("gate_up", (FFN, FFN)) if sublayer == "mlp" else ("qkv", (16, 8, 8))
    child = _Subclass(HIDDEN, sum(parts), parts=parts, tp_group=tp_group("group"), device=DEVICE)
    setattr(replaced.sublayer, name, child)
    tpnorm.load_full_state_dict(replaced, randomise(plain))
    x, upstream = randn(2, 4, 2, HIDDEN)
    for got, want in zip(run(replaced, x, upstream), run(plain, x, upstream), strict=True):
        assert_same(got, want)


class _LowRank(_Wrapper):
    def __init__(self, inner, group, **options):
        super().__init__(inner)
        self.a = tpnorm.replicate(nn.Linear(HIDDEN, 2, bias=False, device=DEVICE), group)
        self.b = tpnorm.ColumnParallelLinear(
            2, inner.out_features, tp_group=group, device=DEVICE, **options
        )

    def forward(self, x):
        return self.inner(x) + self.b(self.a(x))


class _OwnMLP(nn.Module):
    def __init__(self, group):
        super().__init__()
        place = {"tp_group": group, "device": DEVICE}
        self.up = tpnorm.ColumnParallelLinear(HIDDEN, FFN, **place)
        self.down = tpnorm.RowParallelLinear(FFN, HIDDEN, **place)

    def forward(self, x):
        return self.down(self.up(x).relu())


def _with_own_sublayer(group, kind):
    block = _block(group, "mlp")
    if kind == "adapter":
        block.sublayer.gate_up = _LowRank(block.sublayer.gate_up, group)
    elif kind == "own":
        block.sublayer = _OwnMLP(group)
    else:
        block.sublayer = tpnorm.replicate(nn.Linear(HIDDEN, HIDDEN, device=DEVICE), group)
    block.reset_parameters()
    return block


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sublayer", ["adapter", "own", "replicated"])
def test_a_users_own_sublayer(kind, sublayer):
    assert_gradient_parity(
        lambda g: _with_own_sublayer(g, sublayer), randn(6, 2, HIDDEN), tp_group=tp_group(kind)
    )


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_users_own_sublayer_compiles_whole():
    def build(group):
        block = _with_own_sublayer(group, "adapter")
        block.sublayer.down.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
        block.sublayer.gate_up.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
        block.eval()
        return torch.compile(block, fullgraph=True, backend="aot_eager") if group else block

    torch.compiler.reset()
    assert_gradient_parity(build, randn(6, 2, HIDDEN))


@pytest.mark.ranks(2)
def test_the_norms_output_is_not_saved_for_a_users_own_column_linear():
    block, x = _with_own_sublayer(tp_group("group"), "own"), randn(64, HIDDEN)
    with saved_bytes(block) as sizes:
        out = block(x)
    activations = [size for size in sizes.values() if size >= x.nbytes]
    assert sorted(activations) == [x.nbytes, 128 * FFN // 2 * 4]  # h, and the relu's output
    assert out.requires_grad


@pytest.mark.ranks(2)
def test_children_that_do_not_fit_are_refused():
    group = tp_group("group")
    mlp = tpnorm.SwiGLUMLP(HIDDEN, FFN, tp_group=group, device=DEVICE)
    mlp.gate_up = _LowRank(mlp.gate_up, group, parts=2)
    with pytest.raises(ValueError, match="build that one without `parts`"):
        mlp(randn(2, HIDDEN))
    attention = tpnorm.ParallelAttention(HIDDEN, 4, tp_group=group, device=DEVICE)
    attention.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, device=DEVICE)
    with pytest.raises(ValueError, match="qkv must give 24 features on this rank"):
        attention(randn(2, HIDDEN))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("unit", ["add_norm", "sublayer", "sublayer.gate_up", "sublayer.down"])
def test_any_part_may_be_an_fsdp_unit(unit):
    whole, sharded = twins(lambda g: _block(g, "mlp").eval(), tp_group("mesh", dp=2))
    for module in (sharded.get_submodule(unit), sharded):
        fully_shard(module, mesh=grid(2)["dp"])
    x, upstream = randn(2, 8, HIDDEN)
    assert_same(run(sharded, own(x), own(upstream))[2], run(whole, x, upstream / 2)[2])


def _nodes(output):
    waiting, seen = [output.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


@pytest.mark.ranks(2)
def test_in_a_stack_the_linears_own_the_collectives():
    sizes = {"hidden_size": HIDDEN, "intermediate_size": FFN, "num_attention_heads": 2}
    config = tpnorm.LlamaConfig(vocab_size=8, num_hidden_layers=2, **sizes)
    model = tpnorm.Llama(config, tp_group=tp_group("group"), device=DEVICE)
    tpnorm.coalesce_grad_reduce(model)
    ids = torch.randint(8, (2, 6), device=DEVICE)
    loss, by_node = model(ids, labels=ids).loss, {}
    with recording() as events:
        for node in _nodes(loss):
            node.register_prehook(lambda _: events.clear())
            node.register_hook(
                lambda *_, node=node: by_node.setdefault(node.name(), []).append(
                    [event[0] for event in events]
                )
            )
        loss.backward()
    assert by_node["RowLinearBackward"] == [["allgather", "product", "product"]] * 4
    of_columns = ["allgather", "product", "reduce_scatter", "product"]
    assert by_node["ColumnLinearBackward"] == [of_columns] * 4
    assert not any(events for name in by_node if "Norm" in name for events in by_node[name])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "watched", ["layers.0", "layers.1", "layers.0.mlp", "layers.1.attention.add_norm", "norm"]
)
def test_a_hook_sees_this_ranks_tokens(watched):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": FFN, "num_attention_heads": 2}
    options = {"attention_bias": True, "mlp_bias": True, "residual_dropout": 0.1}
    config = tpnorm.LlamaConfig(vocab_size=8, num_hidden_layers=2, **sizes, **options)
    models = twins(lambda g: tpnorm.Llama(config, tp_group=g, device=DEVICE), tp_group("group"))
    ids, seen = torch.randint(8, (2, 6), device=DEVICE), []
    for model in models:
        module = model.get_submodule(watched)
        module.register_forward_hook(lambda _, args, out: seen.append((args[0], out[0])))
        torch.manual_seed(1)
        model(ids, labels=ids).loss.backward()
    for want, got in zip(*seen, strict=True):
        assert_same(got, own(want))
    assert_same(tpnorm.full_grads(models[1]), tpnorm.full_grads(models[0]))


class _Padded(nn.Module):
    """Any length on any number of ranks, as the docs advise."""

    def __init__(self, group, causal, seq_dim):
        super().__init__()
        self.place = {"tp_group": group, "seq_dim": seq_dim}
        attention = tpnorm.ParallelAttention(HIDDEN, 4, causal=causal, device=DEVICE, **self.place)
        norm = tpnorm.AddLayerNorm(HIDDEN, dropout_p=0.1, device=DEVICE, **self.place)
        self.block = tpnorm.PreNorm(norm, attention)

    def forward(self, x, **masks):
        length = x.shape[self.place["seq_dim"]]
        x = tpnorm.scatter_sequence(x, pad=True, **self.place)
        out = torch.add(*self.block(x, length=length, **masks))
        return tpnorm.gather_sequence(out, grad="slice", length=length, **self.place)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("seq_dim", [0, 1])
def test_padding_with_length_is_right_with_and_without_causality(causal, seq_dim):
    x = randn(5, 2, HIDDEN).transpose(0, seq_dim)
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 1, 1]], device=DEVICE)
    for masks in ({}, {"attention_mask": mask}):
        assert_gradient_parity(lambda g: _Padded(g, causal, seq_dim), x, kwargs=masks, split=False)


def _with_pre_hooks(child, *hooks):
    torch.manual_seed(0)
    block = _OutputOnly(tpnorm.AddRMSNorm(HIDDEN), tpnorm.SwiGLUMLP(HIDDEN, FFN, init_std=0.3))
    for hook in hooks:
        getattr(block.sublayer, child).register_forward_pre_hook(hook)
    block(torch.randn(4, 2, HIDDEN)).backward(torch.randn(4, 2, HIDDEN))
    return tpnorm.full_grads(block)


@pytest.mark.parametrize("child", ["gate_up", "down"])
def test_writes_through_data_are_followed_or_refused(child):
    def assign(_, args):
        args[0].data = args[0].data.round()

    def overwrite(_, args):
        args[0].data.round_()

    expected = _with_pre_hooks(child, lambda _, args: args[0].clone(), overwrite)
    assert_same(_with_pre_hooks(child, assign), expected)
    with pytest.raises(RuntimeError, match="changed in place without torch's knowledge"):
        _with_pre_hooks(child, overwrite)


def test_a_hook_can_save_the_input(tmp_path):
    _with_pre_hooks("down", lambda _, args: torch.save(args[0], tmp_path / "x.pt"))
    assert torch.load(tmp_path / "x.pt").shape == (4, 2, FFN)
