"""torch's Muon and AdamW on unsharded tensors, which are cut into matrices by their names."""

import torch

import tpnorm
from tests.parity import DEVICE, assert_same

BF16_ROUNDING = 0.04  # torch's own update is up to half of this from the exact one
SAME_SPLIT = 1e-4 if DEVICE == "cpu" else 5e-3  # a GPU iterates in float16


def llama_matrices(config, name, tensor):
    """The logical matrices in a whole tensor of a Llama, as views, or None if it is AdamW's."""
    matrices = list(tensor) if tensor.dim() == 3 else [tensor]
    if name.endswith("qkv.weight"):
        keys = config.num_key_value_heads * config.head_dim
        return tensor.split([len(tensor) - 2 * keys, keys, keys])
    if name.endswith("gate_up.weight"):
        return [half for matrix in matrices for half in matrix.chunk(2)]
    return matrices if name.endswith((".out.weight", "down.weight")) else None


def random_grads(weights, steps=2):
    generator = torch.Generator().manual_seed(1)
    return [
        {name: torch.randn(w.shape, generator=generator).to(w) for name, w in weights.items()}
        for _ in range(steps)
    ]


def torch_changes(weights, steps, matrices_of, lr=0.01, **options):
    """How far torch's optimizers move `weights`, given the gradients of each of the `steps`."""
    now = {name: weight.clone() for name, weight in weights.items()}
    views = {name: matrices_of(name, weight) for name, weight in now.items()}
    rest = {name: now[name] for name in now if views[name] is None}
    decays = {name: rest[name].dim() > 1 and "bias" not in name for name in rest}
    matrices = [matrix for found in views.values() for matrix in found or ()]
    options = {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.1} | options
    decayed = {
        "params": [rest[n] for n in rest if decays[n]],
        "weight_decay": options["weight_decay"],
    }
    vectors = {"params": [rest[n] for n in rest if not decays[n]], "weight_decay": 0}
    muon = torch.optim.Muon(matrices, lr, **options)
    adamw = torch.optim.AdamW([decayed, vectors], lr, betas=(0.9, 0.95))
    for grads in steps:
        for name, grad in grads.items():
            pairs = zip(views[name] or [now[name]], matrices_of(name, grad) or [grad], strict=True)
            for parameter, part in pairs:
                parameter.grad = part.clone()
        muon.step()
        adamw.step()
    return {name: now[name] - weights[name] for name in now}


def set_grads(model, grads):
    """Give each parameter its shard of a whole gradient."""
    weights = tpnorm.full_state_dict(model)
    tpnorm.load_full_state_dict(model, weights | grads)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    tpnorm.load_full_state_dict(model, weights)


def our_changes(model, steps, optimizer=None, lr=0.01, **options):
    before = tpnorm.full_state_dict(model)
    optimizer = optimizer or tpnorm.Muon(model, lr, **options)
    for grads in steps:
        set_grads(model, grads)
        optimizer.step()
    return {name: now - before[name] for name, now in tpnorm.full_state_dict(model).items()}


def assert_matches_torch(got, want, matrices_of):
    """Compare matrix by matrix, so that a wrong k cannot hide beside a right q."""
    assert got.keys() == want.keys()
    for name in want:
        if (matrices := matrices_of(name, want[name])) is None:
            assert_same({name: got[name]}, {name: want[name]}, 1e-4)
        else:
            for ours, theirs in zip(matrices_of(name, got[name]), matrices, strict=True):
                assert_same({name: ours}, {name: theirs}, BF16_ROUNDING)
