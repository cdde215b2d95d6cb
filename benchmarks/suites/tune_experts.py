"""Candidate tiles of the experts' matmuls, for the table in `tpnorm.kernels.tiles`.

Without a GPU, `--tiny` needs TRITON_INTERPRET=1.
"""

from functools import partial
from unittest import mock

import torch

from benchmarks.case import Case, Step, Work
from benchmarks.stacks.experts import SparseSizes, routing
from benchmarks.stacks.tuning import tuning_case, work_with_patch
from benchmarks.suites.experts import QWEN3
from benchmarks.timing import DEVICE, DTYPE
from tpnorm.kernels import expert_matmuls, tiles
from tpnorm.kernels.spec import ExpertsSpec
from tpnorm.kernels.tiles import Tile
from tpnorm.ops.experts import steps

_CANDIDATES = [
    Tile(rows=128, block=block, chunks=1, warps=warps, stages=stages, occupancy=blocks, depth=64)
    for block, warps, blocks in ((256, 8, 1), (128, 4, 2))
    for stages in (3, 4, 5, 7)
]


def _launch_of(kernel: str, sizes: SparseSizes) -> Step:
    spec = ExpertsSpec("silu", True, None, False, first=0, experts=sizes.experts, distinct=True)
    x = torch.randn(sizes.tokens, sizes.hidden, device=DEVICE, dtype=DTYPE)
    weight = 0.02 * torch.randn(sizes.experts, 2 * sizes.ffn, sizes.hidden).to(x)
    inner, gate_up, rows = steps.up(spec, x, *routing(sizes), weight, None, True)
    assert gate_up is not None
    if kernel == "gate_up":
        return partial(expert_matmuls.gate_up, spec, rows, x, weight, None, gate_up, inner)
    if kernel == "gathering":
        down = weight[:, : sizes.ffn].mT.contiguous()
        return partial(expert_matmuls.matmul, rows, x, down.mT, inner, gather=True)
    if kernel == "contiguous":
        out = x.new_empty(len(inner), sizes.hidden)
        return partial(expert_matmuls.matmul, rows, gate_up, weight.mT, out, gather=False)
    return partial(expert_matmuls.wgrad, rows, x, gate_up, weight.mT, accumulate=False)


def _work(kernel: str, sizes: SparseSizes, tile: Tile | None) -> Work:
    rule = tiles.expert_matmul if tile is None else lambda *_: tile
    patch = mock.patch.object(tiles, "expert_matmul", rule)
    return work_with_patch(_launch_of(kernel, sizes), patch, [expert_matmuls])


def cases(tiny: bool) -> dict[str, Case]:
    return {
        kernel: tuning_case(partial(_work, kernel, QWEN3.shrunk(tiny)), _CANDIDATES, tiny=tiny)
        for kernel in ("gate_up", "gathering", "contiguous", "wgrad")
    }
