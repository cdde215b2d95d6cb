"""Launch shapes, from rules tuned with `python -m benchmarks tune`.

They depend on the width, the options and the chip, never on the number of rows or on a timing
taken at run time, so reruns are bit-identical.
"""

from typing import NamedTuple

_SCRATCH_BYTES = 20480  # shared memory left for reductions and changes of layout


class Chip(NamedTuple):
    processors: int
    shared_bytes: int  # per program
    generation: int = 0  # NVIDIA's major compute capability, and 0 for other makers


class Tile(NamedTuple):
    """A program works on `rows` rows of `chunks * block` columns at a time.

    Triton's blocks are powers of two. Several small chunks cover a width such as 5120 with no
    idle lanes. A row wider than all the chunks is split over several programs.
    """

    rows: int
    block: int
    chunks: int
    warps: int
    stages: int = 1  # depth of the row loop's pipeline
    occupancy: int = 1  # persistent programs per multiprocessor
    reload: bool = False  # read a row again from cache instead of holding it in registers
    depth: int = 0  # in a matmul, how far one step goes along the dimension that is summed over

    def across(self, width: int) -> int:
        """Return how many programs share a row of `width` columns."""
        return ceil_div(width, self.block * self.chunks)

    def workers(self, rows: int, across: int, chip: Chip, samples: int = 1) -> int:
        """Return how many persistent programs share a sample's `rows`, for each piece of a row."""
        slots, steps = (
            max(1, chip.processors * self.occupancy // across),
            ceil_div(rows, self.rows),
        )
        workers = slots // samples
        if 4 * workers * samples < 3 * slots:
            # One wave would leave many slots idle. Several short waves even that out, if each
            # program has enough rows to pay for its partial sums.
            workers = max(1, workers, min(ceil_div(4 * slots, samples), steps // 32))
        return min(workers, steps)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """Return the least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def cover(width: int) -> tuple[int, int]:
    """Return `(block, chunks)` with the fewest chunks that leave under a quarter of lanes idle."""
    block = max(power_of_two(width), 8)
    while block > 64 and ceil_div(width, block) * block * 3 >= width * 4:
        block //= 2
    return block, ceil_div(width, block)


def _whole_rows(width: int, elements: int, per_thread: int) -> Tile:
    """Return a tile of whole rows, of about `elements` values and `per_thread` for a thread."""
    block, chunks = cover(width)
    rows = max(1, elements // power_of_two(block * chunks), 256 // block)
    warps = power_of_two(rows * block * chunks // (32 * per_thread))
    return Tile(rows, block, chunks, min(warps, rows * block // 256, 16))


def norm_forward(width: int) -> Tile:
    if width > 32768:
        return Tile(rows=1, block=8192, chunks=1, warps=8)
    return _whole_rows(width, 2048, 16)


def norm_backward(width: int, column_bytes: int, sums: int, dropout: bool, chip: Chip) -> Tile:
    """Return the tile for `column_bytes` read per element and `sums` vectors kept in registers.

    What matters most is how many bytes a multiprocessor has prefetched. Too few leave the memory
    idle. Too many cost up to a tenth of the speed, and most where the kernel writes most.
    """
    if width * max(sums, 2) > 32768:
        tile = Tile(rows=1, block=4096, chunks=1, warps=8)
    elif width > 8192:
        block, chunks = (4096, ceil_div(width, 4096)) if dropout or sums > 1 else cover(width)
        return Tile(1, block, chunks, warps=min(block // 256, 16), reload=True)
    else:
        thin = width < 1024 or (width > 2048 and sums > 1)
        tile = _whole_rows(width, 2048, 8 if thin else 16)
    step_bytes = tile.rows * tile.block * tile.chunks * column_bytes
    occupancy = max(1, 4 // tile.warps)  # a warp for each of the four schedulers, at least
    if width <= 2048:
        buffers, occupancy = 2, max(occupancy, round(49152 / (2 * step_bytes)))
    else:
        ahead = 49152 if dropout and sums < 2 else 65536
        buffers = min(max(round(ahead / (step_bytes * occupancy)), 2), 4)
    room = (chip.shared_bytes - _SCRATCH_BYTES) // (step_bytes * occupancy)
    return tile._replace(stages=1 + max(0, min(buffers, room)), occupancy=occupancy)


def modulated_backward(width: int, column_bytes: int, sums: int, dropout: bool, chip: Chip) -> Tile:
    """Return the tile for a modulated norm, whose scale and gate take more registers."""
    if width * (sums + 4) > 45056:  # registers, of a multiprocessor's 65536
        if width * max(sums, 2) <= 24576:
            block, chunks = cover(width)
            return Tile(1, block, chunks, warps=min(block // 128, 16), reload=True)
        tile = Tile(rows=1, block=4096, chunks=1, warps=8)
    else:
        tile = _whole_rows(width, 2048, 16)
        while tile.rows * tile.block * tile.chunks * (sums + 4) > 176 * 32 * tile.warps:
            tile = tile._replace(warps=2 * tile.warps)
    step_bytes = tile.rows * tile.block * tile.chunks * column_bytes
    occupancy = max(1, 4 // tile.warps)
    buffers = min(max(round(65536 / (step_bytes * occupancy)), 2), 4)
    room = (chip.shared_bytes - _SCRATCH_BYTES) // (step_bytes * occupancy)
    return tile._replace(stages=1 + max(0, min(buffers, room)), occupancy=occupancy)


def elementwise(width: int) -> Tile:
    block = min(cover(width)[0], 1024)
    return Tile(rows=1024 // block, block=block, chunks=1, warps=4, occupancy=8)


def partial_sums(interpreted: bool, flat: bool) -> Tile:
    if interpreted:  # its time grows with the number of programs
        return Tile(rows=2, block=8192, chunks=1, warps=8)
    if flat:
        return Tile(rows=32, block=128, chunks=1, warps=4)
    return Tile(rows=512, block=16, chunks=1, warps=8)  # usually all rows in one round of loads


def rotary(head_dim: int) -> Tile:
    block = power_of_two(head_dim // 2)
    return Tile(rows=max(1, 1024 // block), block=block, chunks=1, warps=4, stages=3)


def qk_norm_backward(head_dim: int) -> Tile:
    return rotary(head_dim)._replace(stages=1, occupancy=4)


# For 16-bit heads on a chip with Hopper's shared memory, by kernel and padded head size.
# `python -m benchmarks tune_attention` finds them.
_ATTENTION = {
    ("forward", 64): Tile(rows=64, block=64, chunks=1, warps=4, stages=3),
    ("forward", 128): Tile(rows=64, block=64, chunks=1, warps=4, stages=3),
    ("dq", 64): Tile(rows=64, block=32, chunks=1, warps=4, stages=3),
    ("dq", 128): Tile(rows=64, block=32, chunks=1, warps=4, stages=2),
    ("dkv", 64): Tile(rows=64, block=32, chunks=1, warps=4, stages=3),
    ("dkv", 128): Tile(rows=64, block=32, chunks=1, warps=4, stages=3),
}


def attention(kernel: str, lanes: int, itemsize: int, chip: Chip) -> Tile:
    """Return a tile that holds `rows` tokens of `lanes` values, and loops over `block` more."""
    if itemsize == 2 and lanes <= 128 and chip.shared_bytes >= 200 * 1024:
        return _ATTENTION[kernel, max(lanes, 64)]
    # float32 is split in two for its matmuls, so that it takes the room of four 16-bit values.
    token_bytes = lanes * (2 if itemsize == 2 else 8)
    tokens = 64
    while tokens > 16 and 8 * tokens * token_bytes > max(chip.shared_bytes, 65536):
        tokens //= 2
    stages = 2 if 8 * tokens * token_bytes <= chip.shared_bytes else 1
    return Tile(rows=tokens, block=tokens, chunks=1, warps=4, stages=stages)


# Kernels that store a transpose need tall tiles, so that those stores coalesce. Others are flat.
# `python -m benchmarks tune_fp8` finds them.
_FP8 = {
    "amax": Tile(rows=16, block=512, chunks=1, warps=8),
    "cast": Tile(rows=64, block=128, chunks=1, warps=4),
    "transpose": Tile(rows=64, block=128, chunks=1, warps=4),
    "recast_norm": Tile(rows=64, block=64, chunks=1, warps=8),
    "gated_forward_amax": Tile(rows=16, block=512, chunks=1, warps=8),
    "gated_forward": Tile(rows=8, block=256, chunks=1, warps=4),
    "gated_backward_amax": Tile(rows=16, block=512, chunks=1, warps=8),
    "gated_backward": Tile(rows=64, block=64, chunks=1, warps=8),
}


def fp8(kernel: str, width: int) -> Tile:
    tile = _FP8[kernel]
    block = min(tile.block, cover(width)[0])
    return tile._replace(rows=min(tile.rows * tile.block // block, 128), block=block)


def symmetric_product(size: int, chip: Chip) -> Tile:
    """Return a square tile of `rows`, whose loop takes `block` values of each sum at a time."""
    if size > 256 and chip.shared_bytes >= 128 * 1024:
        return Tile(rows=128, block=64, chunks=1, warps=4, stages=3)
    return Tile(rows=64, block=64, chunks=1, warps=4, stages=2)


def logits(width: int) -> Tile:
    block = min(max(power_of_two(width), 256), 4096)
    return Tile(rows=1, block=block, chunks=1, warps=min(block // 256, 8), stages=3)


def router(experts: int) -> Tile:
    block = max(power_of_two(experts), 16)
    return Tile(rows=max(1, 2048 // block), block=block, chunks=1, warps=4, occupancy=8)


def expert_rows(width: int) -> Tile:
    """Return the tile of a kernel that streams the experts' rows, and multiplies no matrices."""
    block = min(cover(width)[0], 1024)
    return Tile(rows=min(2048 // block, 128), block=block, chunks=1, warps=4, occupancy=8)


# For 16-bit operands on a chip with Hopper's shared memory. `python -m benchmarks tune_experts`
# finds them. The wgrad has more stages, since it loads its gather's indices in the same pipeline.
_EXPERTS = {
    "gate_up": Tile(rows=128, block=256, chunks=1, warps=8, stages=4, depth=64),
    "gathering": Tile(rows=128, block=256, chunks=1, warps=8, stages=4, depth=64),
    "contiguous": Tile(rows=128, block=256, chunks=1, warps=8, stages=4, depth=64),
    "wgrad": Tile(rows=128, block=256, chunks=1, warps=8, stages=5, depth=64),
}


def expert_matmul(kernel: str, columns: int, itemsize: int, chip: Chip) -> Tile:
    """Return the tile for a result of `columns` columns. Its `rows` divide `EXPERT_ROWS`."""
    if itemsize == 2 and chip.shared_bytes >= 200 * 1024:
        tile = _EXPERTS[kernel]
    elif not chip.shared_bytes:  # the interpreter, whose time grows with the number of steps
        tile = Tile(rows=128, block=64, chunks=1, warps=4, depth=64)
    elif itemsize == 2:
        stages = 2 if chip.shared_bytes <= 65536 else 5 if kernel == "wgrad" else 4
        tile = Tile(rows=128, block=128, chunks=1, warps=4, stages=stages, depth=32)
    else:
        tile = Tile(rows=64, block=64, chunks=1, warps=4, stages=2, depth=32)
    block = tile.block
    while block > 64 and ceil_div(columns, block) * block * 3 >= columns * 4:
        block //= 2
    return tile._replace(block=block)
