"""The checks across ranks: each kind of mistake raises on every rank, and correct code does not."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests import builders
from tests.parity import DEVICE, KINDS, grid, randn, tp_group
from tpnorm.parallel import checksums, comm, guard

SAME_SHARD, DIFFERS = "has the same shard on every rank", "must be the same on every rank"


def _llama(group, kv_heads=2, **options):
    torch.manual_seed(0)
    config = builders.config(
        vocab_size=32,
        intermediate_size=32,
        num_key_value_heads=kv_heads,
        attention_bias=True,
        initializer_range=0.2,
    )
    return tpnorm.Llama(config, tp_group=group, **{"device": DEVICE, **options})


def _ids(seed=0):
    return torch.randint(32, (2, 8), generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def _loss(model, step=0):
    return model(_ids(step), labels=_ids(step)).loss


def _train(model, loss=_loss, *, steps=5, before_step=lambda: None, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for step in range(steps):
        loss(model, step).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def _block_loss(block, step):
    x = tpnorm.scatter_sequence(randn(8, 2, 16), block.add_norm._group)
    return block(x)[0].square().sum()


def _block(group, first, **norm):
    place = {"tp_group": group, "device": DEVICE}
    sublayer = nn.Sequential(first.to(DEVICE), tpnorm.SwiGLUMLP(16, 32, **place))
    return tpnorm.PreNorm(tpnorm.AddRMSNorm(16, **norm, **place), sublayer)


def _first_ranks(state):
    for value in state.values():
        dist.broadcast(tpnorm.to_local(value), 0)
    return state


def _exchanges():
    return mock.patch.object(comm, "gather_objects", wraps=comm.gather_objects)


def test_checks_grow_rarer():
    due = [count for count in range(1, 1600) if guard.is_due(count)]
    assert due == [1, 2, 4, 8, 16, 32, 64, 128, 256, 509, 1018, 1527]


# Mistakes


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_the_first_ranks_state_dict_on_all(kind):
    model = _llama(tp_group(kind))
    _train(model)
    right = copy.deepcopy(model.state_dict())
    for target in (copy.deepcopy(model), model):
        target.load_state_dict(_first_ranks(copy.deepcopy(right)))
        for _ in range(2):
            with pytest.raises(ValueError, match=SAME_SHARD), torch.no_grad():
                target(_ids())
    model.load_state_dict(right)
    _train(model)


@pytest.mark.ranks(2)
def test_nn_init():
    layer = tpnorm.RowParallelLinear(8, 8, tp_group=tp_group("group"), device=DEVICE)
    nn.init.xavier_uniform_(layer.weight)
    with pytest.raises(ValueError, match=f"RowParallelLinear.weight {SAME_SHARD}"):
        layer(randn(2, 4))

    model = _llama(tp_group("group"))
    _loss(model)  # so that only the optimizer's hook can see it
    nn.init.normal_(model.embedding.weight)
    with pytest.raises(ValueError, match=SAME_SHARD):
        _train(model)

    model = _llama(tp_group("group"))
    torch.manual_seed(dist.get_rank())
    nn.init.normal_(model.norm.weight, 1, 0.1)
    with pytest.raises(ValueError, match=f"[nN]orm.weight.* {DIFFERS}"):
        _train(model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_clipping(dtype):
    model = _llama(tp_group("group"), dtype=dtype)
    with pytest.raises(ValueError, match=r"times the first rank's gradient"):
        _train(model, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


@pytest.mark.parametrize(
    ("factor", "noise", "refused"), [(1.003, 0, 1), (1.005, 8e-3, 1), (1, 2e-2, 0)]
)
def test_a_factor_is_told_from_larger_rounding(factor, noise, refused):
    grads = torch.randn(64, 512)
    ranks = grads, factor * grads * (1 + noise * torch.randn_like(grads))
    rows = torch.stack([torch.stack([checksums.checksum(g) for g in rank]) for rank in ranks])
    if refused:
        with pytest.raises(ValueError, match=r"1\.00[2-5]\d times"):
            checksums.judge_gradients(["w"] * 64, rows, least_error=1e-3)
    else:
        checksums.judge_gradients(["w"] * 64, rows, least_error=1e-3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflow_at", [0, 2])
def test_a_grad_scaler_that_skips_on_one_rank(fused, overflow_at):
    def train(scaler):
        model = _llama(tp_group("group"))
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        for step in range(5):
            scaler.scale(_loss(model, step)).backward()
            if step == overflow_at and dist.get_rank():
                model.embedding.weight.grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    if not fused:
        train(ShardedGradScaler(DEVICE))
    with pytest.raises(ValueError, match="have skipped an optimizer step"):
        train(torch.amp.GradScaler(DEVICE))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_that_nothing_sums(kind):
    group = tp_group(kind)
    _train(_block(group, tpnorm.replicate(nn.LayerNorm(16, device=DEVICE), group)), _block_loss)
    for first in (nn.LayerNorm(16), nn.Linear(16, 16), tpnorm.RMSNorm(16)):
        block = _block(group, first)
        # torch's foreach step, its default on a GPU, itself refuses plain tensors among DTensors.
        optimizer = torch.optim.AdamW(block.parameters(), foreach=kind != "mesh")
        with pytest.raises(ValueError, match=r"another gradient on each rank.*tpnorm.replicate"):
            _train(block, _block_loss, optimizer=optimizer)
    with pytest.raises(ValueError, match="needs reduce_grad=True"):
        _train(_block(group, nn.Identity(), reduce_grad=False), _block_loss)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_another_batch_on_each_rank(kind):
    options, rank = {"tp_group": tp_group(kind), "device": DEVICE}, dist.get_rank()
    with pytest.raises(ValueError, match=f"input_ids {DIFFERS}"):
        _llama(tp_group(kind))(_ids().flip(1) if rank else _ids())
    with pytest.raises(ValueError, match=DIFFERS):  # the first batch agrees
        _train(_llama(tp_group(kind)), lambda model, step: _loss(model, step * rank))
    with pytest.raises(ValueError, match=f"x {DIFFERS}"):
        tpnorm.SwiGLUMLP(8, 8, sequence_parallel=False, **options)(randn(4, 8) + rank)
    block = _block(tp_group(kind), nn.Identity())
    torch.manual_seed(rank)
    with pytest.raises(ValueError, match=f"scatter_sequence .*{DIFFERS}"):
        _train(block, _block_loss)


@pytest.mark.ranks(2)
def test_unequal_shards():
    options = {"tp_group": tp_group("group"), "device": DEVICE}
    x = randn(4 + 2 * dist.get_rank(), 8)
    tpnorm.AddRMSNorm(8, **options)(x)
    tpnorm.AddRMSNorm(8, dropout_p=0.5, **options)(x, row_offset=4 * dist.get_rank())
    for layer in (
        tpnorm.AddRMSNorm(8, dropout_p=0.5, **options),
        tpnorm.ColumnParallelLinear(8, 8, **options),
        tpnorm.RowParallelLinear(16, 8, **options),
        lambda x: tpnorm.gather_sequence(x, tp_group("group"), grad="sum"),
    ):
        with pytest.raises(ValueError, match=r"rank 0 has \(4, 8\).*rank 1 has \(6, 8\)"):
            layer(x)


@pytest.mark.ranks(2)
def test_a_hook_on_one_ranks_norm_under_fp8():
    place = {"tp_group": tp_group("group"), "device": DEVICE}
    block = tpnorm.PreNorm(
        tpnorm.AddRMSNorm(32, **place), tpnorm.SwiGLUMLP(32, 32, fp8=True, **place)
    )
    if dist.get_rank():
        block.add_norm.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="put any hook on all ranks"):
        block(randn(8, 2, 32))


@pytest.mark.ranks(2)
def test_the_environment_asks_for_every_check_or_none():
    embedding = tpnorm.VocabParallelEmbedding(32, 8, tp_group=tp_group("group"), device=DEVICE)
    own = _ids(dist.get_rank())
    with mock.patch.dict(os.environ, TPNORM_CHECKS="0"):
        embedding(own), embedding(own)
    with mock.patch.dict(os.environ, TPNORM_DEBUG="1"), pytest.raises(ValueError, match=DIFFERS):
        embedding(own)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_compiled_code():
    def compiled(model):
        torch.compiler.reset()
        return torch.compile(model, fullgraph=True, backend="aot_eager")

    model = compiled(_llama(tp_group("group")))
    _train(model, steps=3)
    with pytest.raises(ValueError, match=f"input_ids {DIFFERS}"):
        _loss(model, dist.get_rank())
    model.load_state_dict(_first_ranks(model.state_dict()))
    with pytest.raises(ValueError, match=SAME_SHARD):
        _loss(model)
    block = _block(tp_group("group"), nn.LayerNorm(16))
    run = compiled(block)
    with pytest.raises(ValueError, match="another gradient on each rank"):
        _train(block, lambda *_: run(randn(8, 2, 16).chunk(2)[dist.get_rank()])[0].square().sum())


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_graphs():
    def graphed(model):
        return tpnorm.graph_step(lambda ids: model(ids, labels=ids).loss.backward())

    with pytest.raises(ValueError, match=DIFFERS):
        graphed(_llama(tp_group("group")))(_ids(dist.get_rank()))
    model = _llama(tp_group("group"))
    step = graphed(model)

    def train(clip):
        optimizer = torch.optim.AdamW(model.parameters())
        for index in range(17):
            step(_ids(index))
            clip()
            optimizer.step()
            optimizer.zero_grad()

    train(lambda: tpnorm.clip_grad_norm_(model, 0.1))
    with pytest.raises(ValueError, match="times the first rank's gradient"):
        train(lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    with pytest.raises(ValueError, match=f"argument 0 of a graph step {DIFFERS}"):
        for _ in range(32):
            step(_ids(dist.get_rank()))
    model.load_state_dict(_first_ranks(model.state_dict()))
    with pytest.raises(ValueError, match=SAME_SHARD):
        step(_ids())
    assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
    step.release()


@pytest.mark.ranks(2)
def test_a_recording_compares_the_whole_arguments_of_later_replays():
    model, ids, own = _llama(tp_group("group")), _ids(), _ids(dist.get_rank())
    checks = guard.Recording({"ids": ids, "own": own})
    with checks:
        model(ids)
    checks.check(DEVICE)
    ids.copy_(own)
    with pytest.raises(ValueError, match=f"argument 'ids' of a graph step {DIFFERS}"):
        checks.check(DEVICE)


class _Signs(torch.optim.Optimizer):
    """Elementwise, or with LAMB's ratio of two norms."""

    def __init__(self, parameters, trust):
        super().__init__(parameters, {"lr": 0.0})
        self.trust = trust

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                ratio = p.norm() / p.grad.norm() if self.trust else 1
                p -= group["lr"] * ratio * p.grad.sign()


class _EightBit(torch.optim.Adam):
    """Adam whose moments are rounded to 8 bits, with one scale for each block of 16."""

    def step(self):
        super().step()
        for state in self.state.values():
            for blocks in state["exp_avg"].view(-1, 16), state["exp_avg_sq"].view(-1, 16):
                scale = blocks.abs().amax(1, keepdim=True) / 127
                blocks.div_(scale).ceil_().mul_(scale)


@pytest.mark.ranks(2)
def test_optimizers_that_need_whole_matrices():
    def train(build, kind="group"):
        layer = tpnorm.RowParallelLinear(8, 8, False, tp_group=tp_group(kind), device=DEVICE)
        optimizer = build(layer.parameters())
        _train(layer, lambda *_: layer(randn(2, 4)).square().sum(), optimizer=optimizer, steps=2)

    optim = torch.optim
    for build in (optim.Muon, optim.Adafactor, optim.LBFGS, lambda p: _Signs(p, True)):
        with pytest.raises(ValueError, match=r"RowParallelLinear.weight is one rank's shard"):
            train(build)
    for build in (
        optim.RMSprop,
        optim.NAdam,
        optim.Adagrad,
        optim.ASGD,
        _EightBit,
        lambda p: _Signs(p, False),
    ):
        train(build)
    train(optim.Muon, "mesh")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["layers.0.mlp.sublayer.down", "layers.1.attention.sublayer.qkv"])
def test_a_weight_that_changes_before_backward_on_a_mesh(name, frozen):
    def step(model, weight):
        weight.grad = torch.ones_like(weight)
        torch.optim.SGD([weight], 0.1, foreach=True).step()

    for change in (
        lambda model, weight: weight.add_(1),
        lambda model, weight: tpnorm.to_local(weight).add_(1),
        lambda model, weight: tpnorm.load_full_state_dict(model, tpnorm.full_state_dict(model)),
        step,
    ):
        model = _llama(tp_group("mesh"))
        model.get_submodule(name).requires_grad_(change is step or not frozen)
        loss = _loss(model)
        with torch.no_grad():
            change(model, model.get_submodule(name).weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.ranks(2)
def test_a_norms_weight_that_changes_before_backward_on_a_mesh():
    norm, x = tpnorm.RMSNorm(8, tp_group=tp_group("mesh"), device=DEVICE), randn(4, 8)
    y, upstream = norm(x.requires_grad_()), randn(4, 8)
    with torch.no_grad():
        norm.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(upstream)

    norm.requires_grad_(False)
    want, y = torch.autograd.grad(norm(x), x, upstream), norm(x)
    norm.weight.add_(1)
    assert torch.equal(*want, *torch.autograd.grad(y, x, upstream))


# Correct code


def test_bfloat16_replicas_may_drift_over_a_long_run():
    torch.manual_seed(0)
    weights = torch.full((2, 256), 0.1, dtype=torch.bfloat16)
    optimizer = torch.optim.Adam([weights], 3e-3)
    for _ in range(4000):
        grad = 10 * weights[0] - 1 + torch.randn(256)
        weights.grad = (grad * (1 + 2**-8 * torch.randn(2, 256))).bfloat16()
        optimizer.step()

    def judge(replicas):
        rows = torch.stack([checksums.of_replica(replica)[None] for replica in replicas])
        checksums.judge_replicas(["w"], rows)

    judge(weights)
    for mistaken in weights.float(), (1 + 0.1 * torch.randn(2, 256)).bfloat16():
        with pytest.raises(ValueError, match=DIFFERS):
            judge(mistaken)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["checkpoints", "interleave", "lora", "one KV head", "meta"])
def test_correct_training_passes(kind, case):
    options = {"interleave": case == "interleave", "device": "meta" if case == "meta" else DEVICE}
    model = _llama(tp_group(kind), 1 if case == "one KV head" else 2, **options)
    if case == "meta":
        model.to_empty(device=DEVICE).reset_parameters()
    if case == "lora":
        tpnorm.add_lora(model, rank=2, alpha=4)
    for reentrant, layer in enumerate(model.layers if case == "checkpoints" else ()):
        layer.forward = lambda *args, f=layer.forward, r=bool(reentrant): checkpoint(
            f, *args, use_reentrant=r
        )
    with _exchanges() as exchanges:
        _train(model, before_step=lambda: tpnorm.clip_grad_norm_(model, 0.1))
        with torch.inference_mode():
            for _ in range(3):
                model(_ids())
    assert exchanges.called


@pytest.mark.ranks(2)
def test_shards_that_are_rightly_identical_and_parameters_that_rightly_differ():
    group, x = tp_group("group"), randn(2, 8)
    for weight in (torch.zeros(8, 8), torch.randn(8).expand(8, 8), torch.randn(4, 8).repeat(2, 1)):
        layer = tpnorm.ColumnParallelLinear(8, 8, False, tp_group=group, device=DEVICE)
        tpnorm.load_full_state_dict(layer, {"weight": weight})
        _train(layer, lambda layer, _: layer(x).sum())

    layer.own = nn.Parameter(randn(2, 4)[dist.get_rank()])
    layer.megatrons = nn.Parameter(torch.zeros(4, device=DEVICE))
    layer.megatrons.tensor_model_parallel = True
    _train(layer, lambda layer, _: (layer(x) * layer.own + layer.megatrons).square().sum())


@pytest.mark.ranks(2)
def test_one_rank_may_make_calls_that_do_not_communicate():
    block = _block(tp_group("group"), nn.Identity())

    def loss(block, step):
        for _ in range(0 if dist.get_rank() else step):
            with torch.no_grad():
                block.add_norm(tpnorm.scatter_sequence(torch.ones_like(x), tp_group("group")))
        return _block_loss(block, step)

    x = randn(8, 2, 16)
    _train(block, loss, steps=9)


@pytest.mark.ranks(2)
def test_most_steps_exchange_nothing():
    layer = tpnorm.ColumnParallelLinear(8, 8, tp_group=tp_group("group"), device=DEVICE)
    with _exchanges() as exchanges:
        _train(layer, lambda *_: layer(randn(2, 8)).square().sum(), steps=100)
    assert exchanges.call_count == 1 + len([1, 2, 4, 8, 16, 32, 64])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hybrid", [False, True])
def test_data_parallel_replicas_that_round_and_evaluate_apart(kind, hybrid):
    mesh = grid(2)
    if hybrid:
        mesh = init_device_mesh(DEVICE, (2, 1, 2), mesh_dim_names=("dp", "shard", "tp"))
    group, replica = mesh["tp"] if kind == "mesh" else mesh.get_group("tp"), mesh["dp"]
    model, judge = _llama(group), _llama(group)
    for unit in (*model.layers, model):
        policy = MixedPrecisionPolicy(torch.bfloat16)
        fully_shard(unit, mesh=mesh["dp", "shard"] if hybrid else replica, mp_policy=policy)
    noise = torch.Generator(DEVICE).manual_seed(dist.get_rank())

    def before_step():
        for grad in (tpnorm.to_local(p.grad).detach() for p in model.parameters()):
            grad *= 1 + 2**-8 * torch.randn(grad.shape, generator=noise, device=DEVICE)
        if replica.get_local_rank() == 0:
            with torch.no_grad():
                judge(_ids())

    first = 100 * replica.get_local_rank()
    _train(model, lambda model, step: _loss(model, first + step), before_step=before_step, steps=9)
