"""One long row through a Llama-3-8B layer: on one GPU, and on each of 8 context-parallel ranks.

The ranks take turns on the fake process group, so there is no wire time. The weights' gradients are
left unreduced, since that is FSDP2's work. Saved bytes are for a token of the whole row.
"""

import random
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tpnorm
from benchmarks.case import Case, Work
from benchmarks.stacks.fake_group import fake_mesh
from benchmarks.stacks.model import LAYERS, Sizes, randomise, training_work
from benchmarks.stacks.with_tpnorm import Layers
from benchmarks.timing import DEVICE, DTYPE
from tpnorm.parallel.group import Group

RANKS = 8
_ROW = replace(LAYERS, name="1 Llama-3-8B layer", layers=1, batch=1, seq=131072)


def _packed_positions(length: int) -> Tensor:
    """Documents of log-normal lengths, with a median of 1/64 of the row and a few far longer."""
    generator, lengths = random.Random(0), list[int]()
    while sum(lengths) < length:
        lengths.append(max(1, round(length / 64 * generator.lognormvariate(0, 1.3))))
    return torch.cat([torch.arange(count, device=DEVICE) for count in lengths])[None, :length]


def _work(sizes: Sizes, packed: bool, rank: int | None) -> Work:
    layers = Layers(sizes, None)
    randomise(layers)
    if rank is not None:
        cp = Group(fake_mesh(RANKS), "cp_group")
        cp.rank = rank
        tpnorm.context_parallel(layers, cp, reduce_grad=False)
    positions = _packed_positions(sizes.seq) if packed else None
    layout = tpnorm.TokenLayout(1, sizes.seq, position_ids=positions, device=DEVICE)
    shape = (sizes.seq if rank is None else sizes.seq // RANKS, 1, sizes.hidden)
    first = torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=True)

    def forward() -> Tensor:
        x, residual = first, None
        for block in layers.blocks:
            x, residual = block(x, residual, token_layout=layout)
        return x.add(residual)  # type: ignore[arg-type]

    weights: Any = list(layers.parameters())
    upstream = torch.randn_like(first)
    work = training_work(forward, [*weights, first], weights=weights, upstream=upstream)
    return replace(work, counts_collectives=rank is not None)


def _case(sizes: Sizes, title: str, packed: bool) -> Case:
    stacks = {"one-gpu": partial(_work, sizes, packed, None)}
    stacks |= {f"rank-{rank}": partial(_work, sizes, packed, rank) for rank in range(RANKS)}
    return Case(f"{sizes}, {title}", stacks, rounds=3, warm_ups=1, tokens=sizes.tokens)


def cases(tiny: bool) -> dict[str, Case]:
    sizes = replace(_ROW.shrunk(True), seq=128, layers=1) if tiny else _ROW
    return {
        "whole": _case(sizes, "one document", packed=False),
        "packed": _case(sizes, "packed documents", packed=True),
    }
