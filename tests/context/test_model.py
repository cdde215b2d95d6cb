"""A context-parallel Llama gives one process's results, with each of the other features."""

import copy

import pytest
import torch
import torch.distributed as dist

import tpnorm
from tests.builders import random_llama
from tests.context.grids import batch, grid, step
from tests.parity import DEVICE, assert_same, randn, randomise
from tpnorm.checkpointing import tiles

DROPOUT = {"residual_dropout": 0.25}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_scaling": {
        "rope_type": "longrope",
        "short_factor": [1.0, 2.0],
        "long_factor": [3.0, 5.0],
        "original_max_position_embeddings": 13,
        "attention_factor": 1.0,  # by default it sharpens the softmax, which amplifies rounding
    }
}


def pair(fields=(), tp_size=1, **options):
    """One process's model, and the same one on all ranks."""
    mesh = grid(tp=tp_size)
    tp = mesh.get_group("tp") if tp_size > 1 else None
    split = random_llama(tp, fields, cp_group=mesh["cp"], **options)
    return random_llama(None, fields, **options), split


CASES = {  # the kind of batch, its length, the config's fields, and the model's options
    "even": ("whole", 12, {}, {}),
    "short": ("whole", 2, {"tie_word_embeddings": True}, {}),
    "padded past longrope": ("whole", 13, DROPOUT | LONGROPE, {}),
    "longrope": ("whole", 14, LONGROPE, {}),
    "windows": ("packed", 13, DROPOUT | WINDOWS, {"seq_dim": 1}),
    "whole sequences": ("packed left", 11, DROPOUT, {"sequence_parallel": False}),
    "interleave": ("right", 13, DROPOUT, {"interleave": True}),
    "flattened": ("flattened", 13, {"qk_norm": True, "attention_bias": True}, {}),
}


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "tp_size", "cases"),
    [
        (2, 1, ["even", "padded past longrope", "longrope", "interleave", "flattened"]),
        (3, 1, ["short", "padded past longrope", "windows"]),
        (4, 2, ["short", "windows", "whole sequences", "interleave", "flattened"]),
    ],
)
def test_the_loss_and_gradients_are_those_of_one_process(world, tp_size, cases):
    for kind, length, fields, options in map(CASES.get, cases):
        # float32's own error varies tenfold with the draw, so every device takes the CPU's weights.
        weights = tpnorm.full_state_dict(random_llama(None, fields, device="cpu"))
        whole, split = pair(fields, tp_size, **options)
        for model in (whole, split):
            tpnorm.load_full_state_dict(model, weights)
        ids, tokens = batch(kind, length=length)
        assert_same(step(split, ids, tokens), step(whole, ids, tokens))
        if options.get("interleave"):  # one row is cut along its tokens
            assert_same(step(split, ids[:1]), step(whole, ids[:1]))


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "tp_size", "seq_dim"), [(2, 1, 1), (4, 2, 0)])
def test_each_read_out_is_whole_and_differentiable(world, tp_size, seq_dim):
    models, (ids, tokens) = pair((), tp_size, seq_dim=seq_dim), batch("packed left")
    for read in (
        lambda model: model(ids, **tokens).logits,
        lambda model: model.hidden_states(ids, **tokens),
        lambda model: torch.stack(model.log_probs(ids, temperature=0.7, **tokens)),
        lambda model: model(ids, labels=ids, num_items_in_batch=50, **tokens).loss[None],
    ):
        results = []
        for model in models:
            model.zero_grad()
            out = read(model)
            torch.manual_seed(1)
            out.backward(randn(*out.shape))
            results.append({"out": out, **tpnorm.full_grads(model)})
        assert_same(results[1], results[0])


@pytest.mark.ranks(2)
def test_checkpointed_layers_in_tiles_with_lora():
    results, before = [], tiles.tile_tokens
    tiles.tile_tokens = lambda *_: 8
    try:
        for index, model in enumerate(pair(DROPOUT)):
            step(model, *batch())  # the adapters come after the hooks on the base
            tpnorm.add_lora(model, rank=2, alpha=4)
            model.zero_grad()
            torch.manual_seed(0)
            randomise(model)
            if index:
                tpnorm.checkpoint_layers(model, offload=True)
            results.append(step(model, *batch("packed")))
    finally:
        tiles.tile_tokens = before
    assert "embedding.weight" not in results[0] and len(results[0]) > 8
    assert_same(results[1], results[0])


@pytest.mark.ranks(2)
def test_fp8_stays_as_near_to_one_process_as_it_does_on_tp_ranks():
    whole, split = pair({"hidden_size": 64, "intermediate_size": 64}, fp8=True)
    (ids, tokens), bound = batch("packed", rows=2, length=32), 0.1 if DEVICE == "cuda" else 0.03
    assert_same(step(split, ids, tokens), step(whole, ids, tokens), bound)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["whole", "packed"])
def test_a_graph_replays_other_batches_in_bfloat16(kind):
    _, split = pair({"hidden_size": 128, **DROPOUT})

    def run(ids, **tokens):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = split(ids, labels=ids, **tokens).loss
        loss.backward()
        return loss

    graphed = tpnorm.graph_step(run)
    for seed in range(3):
        results, (ids, tokens) = [], batch(kind, length=64, seed=seed)
        for call in (run, graphed):
            split.zero_grad()
            torch.manual_seed(seed)
            loss = call(ids, **tokens).detach()
            results.append({"loss": loss, **tpnorm.full_grads(split)})
        assert_same(results[1], results[0], torch.finfo(torch.bfloat16).eps)
    graphed.release()


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_compiled_model_reduces_its_gradients():
    whole, split = pair({"num_hidden_layers": 1})
    compiled = torch.compile(split, fullgraph=True, backend="aot_eager")
    ids, tokens = batch("packed")
    assert_same(step(split, ids, tokens, compiled), step(whole, ids, tokens))


@pytest.mark.ranks(2)
def test_a_sublayer_that_is_put_in_later_must_be_told_of_the_group():
    whole, split = pair()
    split.layers[1].attention.sublayer = copy.deepcopy(whole.layers[1].attention.sublayer)
    with pytest.raises(ValueError, match="this ParallelAttention has no cp_group"):
        step(split, *batch())
    tpnorm.context_parallel(split, grid()["cp"])
    assert_same(step(split, *batch()), step(whole, *batch()))


@pytest.mark.ranks(2)
def test_one_rank_exports(tmp_path):
    whole, split = pair()
    split.save_pretrained(tmp_path / "model")
    loaded = tpnorm.Llama.from_pretrained(
        tmp_path / "model", cp_group=dist.group.WORLD, device=DEVICE
    )
    assert_same(step(loaded, *batch()), step(whole, *batch()))
