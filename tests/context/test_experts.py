"""Experts route a stripe, and their balancing loss is still that of all the row's real tokens."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import tpnorm
from tests.builders import llama, random_llama
from tests.context.grids import batch, grid, step
from tests.parity import DEVICE, assert_same, randn


@pytest.mark.ranks(2)
def test_a_sublayer_takes_whole_masks_and_routes():
    results, x, (_, tokens) = [], randn(13, 3, 16), batch("left")
    given = torch.rand(14, 3, 4, device=DEVICE).topk(2).indices
    for cp in (None, grid()["cp"]):
        torch.manual_seed(0)
        moe = tpnorm.MixtureOfExperts(16, 32, 4, 2, shared_ffn_size=16, device=DEVICE)
        model = nn.ModuleList([tpnorm.ParallelAttention(16, 2, device=DEVICE), moe])
        tpnorm.context_parallel(model, cp)
        own = model[0](tpnorm.scatter_context(x, cp, pad=True), length=13, **tokens)
        with tpnorm.record_routing(model) as routing:
            own = own + moe(own, length=13, **tokens)
            own = own + moe(own, length=13, experts=given if cp else given[:13], **tokens)
        if dist.get_rank() == 0:  # reading it takes no collective
            routing.tokens_per_expert()
        out, losses = (
            tpnorm.gather_context(own, cp, length=13),
            routing.balancing_loss(per_sequence=True),
        )
        (out.square().mean() + losses.sum()).backward()
        chosen = torch.stack(routing.chosen_experts())[:, :13]
        counts = {"chosen": chosen.float(), "loads": routing.tokens_per_expert().float()}
        results.append(({"out": out, "losses": losses, **tpnorm.full_grads(model)}, counts))
    assert_same(results[1][0], results[0][0])
    assert_same(results[1][1], results[0][1], 0)


SPARSE = {"num_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "tp_size"), [(2, 1), (4, 2)])
def test_a_sparse_llama_gives_the_results_of_one_process(world, tp_size):
    mesh = grid(tp=tp_size)
    whole = random_llama(None, SPARSE)
    split = llama(mesh["tp"], SPARSE, cp_group=mesh["cp"], interleave=tp_size > 1)
    tpnorm.load_full_state_dict(split, tpnorm.full_state_dict(whole))
    tpnorm.checkpoint_layers(split)
    for unit in (*split.layers, split):
        fully_shard(unit, mesh=mesh["cp"])
    for kind in ("whole", "packed left"):
        (ids, tokens), results, chosen = batch(kind), [], []
        for model in (whole, split):
            with tpnorm.record_routing(model) as routing:
                results.append(step(model, ids, tokens))
            chosen.append(torch.stack(routing.chosen_experts()))
        assert_same(results[1], results[0])
        assert torch.equal(*chosen)
    tokens |= {"experts": (chosen[0] + 1) % 4, "num_items_in_batch": 50}
    assert_same(step(split, ids, tokens), step(whole, ids, tokens))
