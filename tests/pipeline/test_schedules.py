"""torch's schedules give the stages of a Llama the results of one process, or are refused."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tpnorm
from tests.parity import assert_same
from tests.pipeline.pipelines import (
    MICRO_BATCHES,
    SPARSE,
    assert_gradients,
    assert_step,
    build,
    grid,
    schedule_of,
    shard,
    step,
    uneven_batch,
)
from tpnorm.checkpointing import tiles


def check_with_fsdp(kind, mesh):
    """Each data-parallel rank takes its own rows, and divides by the count of all targets."""

    def prepare(model):
        tpnorm.coalesce_grad_reduce(model)
        shard(model, mesh["dp"])

    whole, stages = build(kind, mesh, prepare=prepare)
    dp, batch = mesh["dp"], uneven_batch()
    counted = (batch["labels"] != -100) & (batch["position_ids"] != 0)
    own = {name: rows.chunk(dp.size())[dp.get_local_rank()] for name, rows in batch.items()}
    own["num_items_in_batch"] = counted.sum().expand(MICRO_BATCHES)
    schedule = schedule_of(kind, stages, mesh, lambda loss, _: loss * dp.size(), scale_grads=False)
    for _ in range(2 if kind == "v" else 1):  # the second adds to the gradients of the first
        step(schedule, own)
        whole(**batch).loss.backward()
    assert_gradients(stages, whole)
    norm = tpnorm.clip_grad_norm_(stages, 0.01, pp_group=mesh["pp"])
    assert_same(norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.01))
    assert_gradients(stages, whole)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["1f1b", "interleaved", "zero_bubble"])
def test_with_tensor_parallelism(kind):
    mesh = grid(pp=2)
    assert_step(kind, mesh, *build(kind, mesh, prepare=tpnorm.coalesce_grad_reduce))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "world"), [("1f1b", 4), ("interleaved", 4), ("v", 4), ("zero_bubble", 8)]
)
def test_with_fsdp(kind, world):
    check_with_fsdp(kind, grid(pp=2, dp=2))  # and 8 ranks have tensor parallelism as well


def _with_lora(model):
    torch.manual_seed(2)
    tpnorm.add_lora(model, rank=2, alpha=2)
    for name, parameter in model.named_parameters():
        if name.endswith(".b"):
            with torch.no_grad():
                tpnorm.to_local(parameter).fill_(0.1)


GEMMA = {"norm_placement": "sandwich", "qk_norm": True, "scale_embeddings": True}
WINDOWS = {"sliding_window": 2, "layer_types": ["full_attention", "sliding_attention"]}
FEATURES = {
    "biases, batch first": {"fields": {"attention_bias": True, "mlp_bias": True}, "seq_dim": 1},
    "gemma": {"fields": GEMMA | WINDOWS, "prepare": tpnorm.coalesce_grad_reduce},
    "whole_sequences": {"sequence_parallel": False},
    "interleave": {"interleave": True},
    "checkpoints": {"prepare": lambda model: tpnorm.checkpoint_layers(model, offload=True)},
    "experts": {"fields": SPARSE, "prepare": tpnorm.coalesce_grad_reduce},
    "lora": {"prepare": _with_lora},
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_split_backward_with_each_feature(feature):
    mesh = grid(pp=1)  # each rank has both stages, and half of their weights
    whole, stages = build("v", mesh, tp_group=mesh.get_group("tp"), **FEATURES[feature])
    if feature == "lora":
        _with_lora(whole)
    assert_step("v", mesh, whole, stages)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["1f1b", "zero_bubble"])
def test_dropout_has_the_masks_of_one_process(kind):
    mesh, batch = grid(pp=2), uneven_batch()
    whole, stages = build(kind, mesh, {"residual_dropout": 0.3})
    schedule = schedule_of(kind, stages, mesh)
    torch.manual_seed(3)
    for _ in range(2):
        for stage in stages:
            stage.zero_grad()
        step(schedule, batch)
    torch.manual_seed(3)
    for _ in range(2):
        whole.zero_grad()
        _by_micro_batch(whole, batch)
    assert_gradients(stages, whole)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["1f1b", "zero_bubble"])
def test_the_last_stage_gives_logits_without_labels(kind):
    mesh, ids = grid(pp=2), uneven_batch()["input_ids"]
    whole, stages = build(kind, mesh)

    def loss_fn(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    schedule = schedule_of(kind, stages, mesh, loss_fn)
    logits, wanted = schedule.step(input_ids=ids, target=ids), whole(ids).logits
    loss_fn(wanted, ids).backward()
    assert_gradients(stages, whole)
    with torch.no_grad():
        evaluated = schedule.eval(input_ids=ids, target=ids)
    if stages[-1].stage.is_last:
        assert_same(logits, wanted)
        assert_same(evaluated, wanted)


@pytest.mark.ranks(2)
def test_a_split_backward_trains_a_stage_after_frozen_ones():
    mesh, batch = grid(pp=2), uneven_batch()
    whole, stages = build("zero_bubble", mesh)
    for model in (whole, *stages):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith(("layers.3.", "head.")))
    step(schedule_of("zero_bubble", stages, mesh), batch)
    whole(**batch).loss.backward()
    if stages[1].stage.is_last:
        assert_gradients(stages[1:], whole)


@pytest.mark.ranks(2)
def test_a_float32_residual_passes_between_stages_in_mixed_precision():
    mesh, policy = grid(pp=1, dp=2), {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}

    def prepare(model, casts=False):
        for layer in model.layers:
            fully_shard(layer, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(**policy))
        of_root = MixedPrecisionPolicy(**policy, cast_forward_inputs=casts)
        fully_shard(model, mesh=mesh["dp"], mp_policy=of_root)

    whole, stages = build("v", mesh, {"residual_in_fp32": True}, prepare=prepare)
    prepare(whole)
    ids = uneven_batch(rows=MICRO_BATCHES)["input_ids"]
    losses = step(schedule_of("v", stages, mesh), {"input_ids": ids, "labels": ids})
    for row in ids.split(1):
        loss = whole(row, labels=row).loss
        (loss / MICRO_BATCHES).backward()
        assert_same(losses.pop(0)[0], loss.detach())
    assert_gradients(stages, whole, 1e-2)  # the weight pass may add two of them in bfloat16

    _, stages = build("v", mesh, {"residual_in_fp32": True}, prepare=lambda m: prepare(m, True))
    _assert_refused("cast_forward_inputs=False", schedule_of("v", stages, mesh), uneven_batch())


def _assert_refused(message, schedule, batch):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as raised:
        step(schedule, batch)
    assert message in str(raised.value.__cause__ or raised.value)  # torch may wrap it


@pytest.mark.ranks(2)
def test_what_a_schedule_would_get_wrong_is_refused():
    mesh, batch = grid(pp=1), uneven_batch()
    _, stages = build("v", mesh)
    boundaries = torch.tensor([0, 7, 14, 28, 42], dtype=torch.int32, device=batch["labels"].device)
    for message, wrong in {
        "5 rows do not divide into 3": uneven_batch(rows=5),
        "position_ids": batch | {"cu_seq_lens_q": boundaries},
        "scale_grads=False": batch | {"num_items_in_batch": 20},
    }.items():
        _assert_refused(message, schedule_of("v", stages, mesh), wrong)
    _assert_refused("built with stage=(1, 2)", schedule_of("v", stages[::-1], mesh), batch)

    schedule = schedule_of("v", stages, mesh)
    with pytest.raises(TypeError, match="every stage needs the whole batch"):
        schedule.step(batch["input_ids"], target=batch["labels"])
    schedule = schedule_of("v", stages, mesh)
    step(schedule, batch)
    _assert_refused("pad every batch to one shape", schedule, uneven_batch(length=9))

    def shard_layers_alone(model):
        fully_shard(model.layers[-1], mesh=mesh["dp"])

    def compile_a_layer(model):
        model.layers[-1].forward = tpnorm.compile_forward(model.layers[-1], backend="eager")

    for message, options in {
        "fully_shard on the stage too": {"prepare": shard_layers_alone},
        "compiled code cannot split": {"prepare": compile_a_layer},
        "scales and splits only `grad`": {"main_grad": True},
    }.items():
        _assert_refused(message, schedule_of("v", build("v", mesh, **options)[1], mesh), batch)


def _by_micro_batch(whole, batch):
    """Run backward on each micro-batch in turn, since masks and FP8's scales depend on its rows."""
    count = ((batch["labels"] != -100) & (batch["position_ids"] != 0)).sum()
    for rows in torch.arange(len(batch["labels"])).chunk(MICRO_BATCHES):
        part = {name: values[rows] for name, values in batch.items()}
        whole(**part, num_items_in_batch=count).loss.backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("with_fsdp", [False, True])
def test_with_context_parallelism(with_fsdp):
    mesh, batch = grid(pp=1, dp=2), uneven_batch()
    options = {"prepare": lambda model: shard(model, mesh["dp"])} if with_fsdp else {}
    whole, stages = build("v", mesh, {"residual_dropout": 0.2}, cp_group=mesh["dp"], **options)
    torch.manual_seed(3)
    step(schedule_of("v", stages, mesh), batch)
    torch.manual_seed(3)
    _by_micro_batch(whole, batch)
    assert_gradients(stages, whole)


@pytest.mark.ranks(2)
def test_a_split_backward_in_fp8():
    mesh, batch = grid(pp=1), uneven_batch(length=8)
    fields = {"hidden_size": 64, "intermediate_size": 32, "mlp_bias": True}
    found = []
    for kind in ("interleaved", "v"):
        _, stages = build(kind, mesh, fields, fp8=True)
        step(schedule_of(kind, stages, mesh), batch)
        found.append(tpnorm.full_grads(stages[1]))
    assert_same(*found)


@pytest.mark.ranks(2)
def test_a_split_backward_of_tiles():
    mesh = grid(pp=1)
    with mock.patch.object(tiles, "tile_tokens", lambda widest, trains: 4):
        assert_step("v", mesh, *build("v", mesh, prepare=tpnorm.checkpoint_layers))
