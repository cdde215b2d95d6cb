"""Meshes with a context-parallel axis, and the batches that its tests share."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tpnorm
from tests.parity import DEVICE


@functools.cache
def grid(dp=1, tp=1):
    shape = (dp, dist.get_world_size() // (dp * tp), tp)
    return init_device_mesh(DEVICE, shape, mesh_dim_names=("dp", "cp", "tp"))


def batch(kind="whole", rows=3, length=13, seed=0):
    """Random ids, and the keywords that describe them."""
    ids = torch.randint(259, (rows, length), generator=torch.Generator().manual_seed(seed))
    index, row = torch.arange(length), torch.arange(rows)[:, None]
    tokens = {}
    if "packed" in kind:
        tokens["position_ids"] = index % (4 + row)
    if "left" in kind:
        tokens["attention_mask"] = (index >= 2 * row).long()
    if "right" in kind:
        tokens["attention_mask"] = (index < length - row).long()
    if "flattened" in kind:
        ends = [0, 1, length // 2, *range(length, rows * length + 1, length)]
        tokens["cu_seq_lens_q"] = torch.tensor(ends)
    return ids.to(DEVICE), {name: value.to(DEVICE) for name, value in tokens.items()}


def step(model, ids, tokens=(), call=None):
    """The loss and all gradients of one forward and backward, which adds to earlier gradients."""
    tokens = dict(tokens)
    labels = ids.where(tokens.get("attention_mask", ids + 1) != 0, -100)
    torch.manual_seed(1)
    loss = (model if call is None else call)(ids, labels=labels, **tokens).loss
    loss.backward()
    return {"loss": loss.detach(), **tpnorm.full_grads(model)}
