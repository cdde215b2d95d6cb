"""Head counts and MLP widths that the ranks do not divide, against one process."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.fsdp import fully_shard

import tpnorm
from tests.fp8.test_ranks import WHOLE_MODEL
from tests.interleave.models import batch, llama, step
from tests.parity import DEVICE, KINDS, assert_same, count, grid, randn, recording, tp_group
from tpnorm.parallel.heads import Heads

HEADS = [(2, 9, 3), (4, 9, 3), (4, 14, 2), (8, 28, 4), (4, 40, 10), (3, 6, 1), (4, 5, 5), (2, 6, 3)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(1, 12), st.integers(1, 9), st.data())
def test_each_query_head_meets_its_own_key_and_value_once(kv_heads, per_kv, data):
    ranks = data.draw(st.integers(1, kv_heads * per_kv))
    heads = Heads(kv_heads * per_kv, kv_heads, head_dim=1, ranks=ranks)
    whole = [
        name
        for kv in range(kv_heads)
        for name in (*[("q", kv * per_kv + i) for i in range(per_kv)], ("k", kv), ("v", kv))
    ]
    met = []
    for rank in range(ranks):
        names = [whole[column] for run in heads.qkv_columns(rank) for column in run]
        size = len(names) // len(heads.kv(rank))
        for start in range(0, len(names), size):
            *queries, key, value = names[start : start + size]
            met += [(query, key, value) for query in queries]
        assert len(heads.queries(rank)) <= -(-heads.num_heads // ranks)
    want = [(("q", h), ("k", h // per_kv), ("v", h // per_kv)) for h in range(heads.num_heads)]
    assert met == want


def _attention(heads, kv_heads, group, head_dim=8, **options):
    biases = {"qkv_bias": True, "out_bias": True}
    return tpnorm.ParallelAttention(
        24, heads, kv_heads, head_dim=head_dim, tp_group=group, device=DEVICE, **biases, **options
    )


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "heads", "kv_heads"), HEADS)
def test_attention(world, heads, kv_heads):
    for kind, options in [
        ("group", {"qk_norm": True}),
        ("mesh", {"qk_norm": True, "qk_norm_across_heads": True, "sliding_window": 5}),
        ("group", {"sequence_parallel": False}),
    ]:
        build = functools.partial(_attention, heads, kv_heads, **options)
        tpnorm.testing.assert_gradient_parity(
            build,
            randn(2 * world, 2, 24),
            tp_group=tp_group(kind),
            split=options.get("sequence_parallel", True),
        )


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 4), (8, 2), (5, 1)])
def test_a_norm_across_heads_is_that_of_the_whole_projection(heads, kv_heads):
    """With (5, 1) the last ranks hold no row of `qkv`."""
    options = {"head_dim": 2, "qk_norm": True, "qk_norm_across_heads": True}
    build = functools.partial(_attention, heads, kv_heads, **options)
    tpnorm.testing.assert_gradient_parity(build, randn(8, 2, 24))


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "ffn_size"), [(2, 33), (3, 50), (4, 5), (4, 1), (3, 128)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mlp", [tpnorm.SwiGLUMLP, tpnorm.ParallelMLP])
def test_mlps(world, ffn_size, kind, mlp):
    tpnorm.testing.assert_gradient_parity(
        lambda group: mlp(24, ffn_size, bias=True, tp_group=group, device=DEVICE),
        randn(2 * world, 2, 24),
        tp_group=tp_group(kind),
    )


ODD = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8, "intermediate_size": 45}
FOR_FP8 = {**ODD, "head_dim": 16, "intermediate_size": 80}


@pytest.mark.ranks
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_llama_has_the_weights_masks_and_norm_of_one_process(world, kind):
    found = []
    for group in (None, tp_group(kind)):
        torch.manual_seed(0)
        config = llama(None, config=ODD).config
        model = tpnorm.Llama(config, tp_group=group, device=DEVICE)
        weights = tpnorm.full_state_dict(model)
        model(**batch(3)).loss.backward()
        norm = tpnorm.clip_grad_norm_(model, 0.01)
        found.append((weights, norm, tpnorm.full_grads(model)))
    (want_weights, want_norm, want_grads), (weights, norm, grads) = found
    assert_same(weights, want_weights, 0)
    assert_same(norm, want_norm)
    assert_same(grads, want_grads)


@pytest.mark.ranks(2, interpret=True)
@pytest.mark.slow
def test_on_the_kernels():
    want = step(llama(None, 1, ODD), batch(1, 6))
    assert_same(step(llama(tp_group("group"), 1, ODD), batch(1, 6)), want)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("seq_dim", [0, 1])
def test_interleaved_with_main_grad(rows, seq_dim):
    model = llama(tp_group("group"), config=ODD, interleave=True, main_grad=True, seq_dim=seq_dim)
    for parameter in model.layers.parameters():
        if parameter.dim() > 1:
            parameter.main_grad = torch.zeros_like(parameter)
    assert_same(step(model, batch(rows)), step(llama(None, config=ODD), batch(rows)))


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "interleave"), [(2, False), (3, False), (3, True)])
def test_fp8(world, interleave):
    config = {**FOR_FP8, "intermediate_size": 80 if world == 3 else 96}
    model = llama(tp_group("group"), config=config, fp8=True, interleave=interleave)
    want = step(llama(None, config=config, fp8=True), batch(2))
    assert_same(step(model, batch(2)), want, WHOLE_MODEL)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ffn_size", [45, 1])
def test_fsdp(kind, ffn_size):
    config = {**ODD, "intermediate_size": ffn_size}
    whole, model = llama(None, config=config), llama(tp_group(kind, dp=2), config=config)
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=grid(2)["dp"])
    tpnorm.load_full_state_dict(model, tpnorm.full_state_dict(whole))
    for _ in range(2):
        assert_same(step(model, batch(2)), step(whole, batch(2)))
    assert_same(tpnorm.full_state_dict(model), tpnorm.full_state_dict(whole), 0)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_compiled():
    torch.compiler.reset()
    config = {**ODD, "residual_dropout": 0.0, "qk_norm_across_heads": True}
    model = llama(tp_group("mesh"), 1, config)
    want = step(model, batch(2))
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(step(model, batch(2)), want)


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_in_a_graph():
    found = []
    for wrap in (lambda fn: fn, tpnorm.graph_step):
        model = llama(tp_group("group"), config={**ODD, "qk_norm_across_heads": True})
        replay = wrap(lambda model=model, **inputs: model(**inputs).loss.backward())
        torch.manual_seed(1)
        for _ in range(4):
            replay(**batch(2))
        found.append(tpnorm.full_grads(model))
    assert_same(*found)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("heads", "kv_heads", "exchanges"), [(4, 2, 0), (12, 3, 1), (9, 3, 2)])
def test_columns_travel_only_where_the_cuts_differ(heads, kv_heads, exchanges):
    attention = _attention(heads, kv_heads, tp_group("group"))
    with recording() as events:
        attention(randn(3, 2, 24))
    assert count(events, "c10d::alltoall_base_") == exchanges


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 1), (3, 1)])
def test_columns_travel_without_the_tokens_beyond_length(heads, kv_heads):
    def build(group):
        sizes = 8 * heads, heads, kv_heads
        return tpnorm.ParallelAttention(*sizes, causal=False, tp_group=group, device=DEVICE)

    tpnorm.testing.assert_gradient_parity(build, randn(8, 2, 8 * heads), kwargs={"length": 7})
