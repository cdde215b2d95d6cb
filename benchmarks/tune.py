"""Times candidate launch shapes, from which the rules in `tpnorm.kernels.tiles` are written.

    python -m benchmarks.tune --out DIR [--width 4096 5120] [--kernel norm_backward]

Prints the best shapes for each kernel, option set and width, and what the current rule achieves.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources, PTXASError

from tpnorm.kernels import gated, norm_backward, norm_forward, tiles
from tpnorm.kernels.spec import GateSpec, NormGrads, NormSpec
from tpnorm.kernels.tiles import Tile

ELEMENTS = 2**26
OPTIONS = {
    "norm_forward": ("rms", "add_rms", "dropout_rms", "dropout_layer"),
    "norm_backward": ("rms", "add_rms", "dropout_rms", "dropout_layer"),
    "elementwise": ("separate", "interleaved"),
}


class Case(NamedTuple):
    kernel: str  # the name of its rule
    options: str
    width: int


def _shapes(case: Case) -> Iterator[Tile]:
    width, backward = case.width, case.kernel == "norm_backward"
    if case.kernel == "elementwise":
        blocks = [(1, 1024, 4), (1, 2048, 4), (1, 2048, 8), (1, 512, 2), (2, 256, 2), (4, 256, 4)]
        yield from (Tile(rows, block, 1, warps) for rows, block, warps in blocks)
        return
    whole = tiles.power_of_two(width)
    covers = {tiles.cover(width), (whole, 1)}
    if width != whole:
        covers |= {(block, -(-width // block)) for block in (whole // 4, whole // 8)}
    if width > 8192:
        covers |= {(4096, -(-width // 4096)), (4096, 1)}
    for (block, chunks), rows, warps in itertools.product(
        sorted(covers), (1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16)
    ):
        elements = rows * block * chunks
        fits = rows * block >= 256 * warps and elements <= (40 if backward else 64) * 32 * warps
        if fits and elements >= (1024 if backward else 512) and (rows == 1 or elements <= 4096):
            yield Tile(rows, block, chunks, warps)


def candidates(case: Case) -> Iterator[Tile]:
    """One for each binary: occupancy is chosen at launch."""
    for tile in _shapes(case):
        if case.kernel != "norm_backward":
            yield tile
            continue
        per_thread = tile.rows * tile.block * tile.chunks // (32 * tile.warps)
        for stages in (1, 2) if case.width > 8192 and per_thread > 16 else (2, 3, 4, 5):
            yield tile._replace(stages=stages)
        if per_thread > 16 and case.width > 8192:
            yield from (tile._replace(reload=True, stages=stages) for stages in (1, 2))


def _call(case: Case, pool: torch.Tensor) -> tuple[Callable[[], None], int]:
    """The launch on tensors cut from `pool`, and the least bytes that it moves."""
    width, options = case.width, case.options
    rows = pool.shape[1] // width
    a, b, c, d, e = (row[: rows * width].view(rows, width) for row in pool)
    if case.kernel == "elementwise":
        gate = GateSpec("silu", None, options == "interleaved", True)
        packed, dpacked = (pool[i : i + 2].view(-1)[: 2 * a.numel()].view(rows, -1) for i in (0, 3))
        first, up = (packed, None) if gate.interleaved else (a, b)
        dfirst, dup = (dpacked, None) if gate.interleaved else (d, e)

        def both_ways() -> None:
            gated.gated_forward(gate, first, up, None, None, d)
            gated.gated_backward(gate, c, first, up, None, None, (dfirst, dup, None, None, None))

        return both_ways, 8 * a.nbytes
    adds, drops, layer = options != "rms", "dropout" in options, "layer" in options
    threshold = 6554 if drops else 0
    spec = NormSpec(layer, 1e-6, False, None, a.dtype, None, False, threshold, 0, 1, 0, 0, True)
    weight, stats = a[0], torch.ones(2 * rows, device="cuda")
    if case.kernel == "norm_forward":
        vectors = (None, weight, b[0] if layer else None, None, None)
        outputs = (d, None, e if adds else None, stats)
        inputs = (a, None, b if adds else None, None, vectors, None)
        return lambda: norm_forward.norm_forward(spec, *inputs, outputs), (2 + 2 * adds) * a.nbytes
    wanted = (False, True, layer, False, False)
    grads = NormGrads(d, None, e if drops else None, a.new_empty(sum(wanted), width), wanted)
    saved = ((b, None, c if adds else None), a, stats, None, weight, None, None)
    return lambda: norm_backward.norm_backward(spec, *saved, grads), (3 + adds + drops) * a.nbytes


def bandwidth(call: Callable[[], object], moved: int, repeats: int = 7) -> float:
    """Median TB/s."""
    call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(500_000)  # lets the host queue everything
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return moved / statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1e9


def measure(case: Case, tile: Tile | None, pool: torch.Tensor, repeats: int = 7) -> float:
    """With `tile` in place of the rule; 0 if it does not fit the chip."""
    for module in (gated, norm_forward, norm_backward):
        module._config.cache_clear()
    rule = getattr(tiles, case.kernel) if tile is None else lambda *_: tile
    with mock.patch.object(tiles, case.kernel, rule):
        try:
            return bandwidth(*_call(case, pool), repeats)
        except (OutOfResources, PTXASError):
            return 0.0


def _compile(job: tuple[Case, Tile | None]) -> None:
    measure(*job, torch.ones(5, 2 * job[0].width, device="cuda", dtype=torch.bfloat16), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--width", type=int, nargs="+", default=[128, 1024, 4096, 5120, 8192, 16384]
    )
    parser.add_argument("--kernel", nargs="+", choices=list(OPTIONS), default=list(OPTIONS))
    args = parser.parse_args()
    cases = [Case(k, o, w) for k in args.kernel for w in args.width for o in OPTIONS[k]]
    jobs = [(case, tile) for case in cases for tile in (None, *candidates(case))]
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as workers:
        workers.map(_compile, jobs, chunksize=4)

    pool = torch.randn(5, ELEMENTS, device="cuda", dtype=torch.bfloat16)
    ceiling = bandwidth(lambda: torch.add(pool[0], pool[1], out=pool[4]), 3 * pool[0].nbytes)
    print(f"{torch.cuda.get_device_name()}: an add reaches {ceiling:.2f} TB/s")
    print(f"shares of that, for ({', '.join(Tile._fields)})")
    results = {}
    for case in cases:
        shares = []
        for tile in candidates(case):
            elements = tile.rows * tile.block * tile.chunks
            counts = [
                n for n in (1, 2, 3, 4, 8, 16) if 2048 <= n * elements <= max(16384, elements)
            ]
            for occupancy in counts if case.kernel == "norm_backward" else [1]:
                tile = tile._replace(occupancy=occupancy)
                shares.append((round(measure(case, tile, pool) / ceiling, 3), tuple(tile)))
        shares.sort(key=lambda entry: -entry[0])
        current = measure(case, None, pool) / ceiling
        results[" ".join(map(str, case))] = {"rule": current, "candidates": shares}
        print(*case, f"rule {current:.3f}, best", *shares[0], flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "tune.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
