"""Compiles kernel variants once and launches them with little host time.

Triton's own call path works out a specialisation from every argument on every call, and compiles
again when an integer changes its divisibility. Here a variant depends on dtypes, alignment and
the kernel's `Config` alone, so a new token count never compiles anything.

A kernel lists its pointers (None where absent), then its row strides, then its other scalars,
each annotated with its type, then one compile-time argument: the `Config`. A `TensorDescriptor`,
for loads and stores by TMA, may take a pointer's place.

This is the only module that knows Triton's private calling convention. On a release where that
is not known to hold, it launches the same binaries through Triton's public call.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from math import gcd
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from tpnorm.kernels.tiles import Chip, Tile
from tpnorm.torch_internals import current_gpu, current_raw_stream, has_no_memory, waited

# The releases in whose source `CompiledKernel.run` takes what `_direct_call` passes. The arguments
# go by position into C, so another order might launch with wrong values and raise nothing.
_DIRECT_CALL_RELEASES = ("3.6", "3.7", "3.8", "3.9")

_PLAIN = frozenset((type(None), Tensor, torch.nn.Parameter, TensorDescriptor))
_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    torch.uint8: "*u8",
    torch.bool: "*i1",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class _Constants:
    """The values of a `Config`, which its kernel gets as the argument `C`."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.__dict__.update({name: tl.constexpr(value) for name, value in values.items()})
        self._name = "_".join(f"{name}_{value}" for name, value in sorted(values.items()))

    def __repr__(self) -> str:  # Triton keys its disk cache on this.
        return self._name


class Config:
    """A kernel's compile-time values as attributes, with the variants compiled for them.

    Build it in a cached function, since a new object would compile its variants again.
    """

    def __init__(self, kernel: Any, tile: Tile, **values: Any) -> None:
        shape = ("rows", "block", "chunks", "stages", "reload", "depth")
        values.update({name: getattr(tile, name) for name in shape})
        values["interpreted"] = not isinstance(kernel, triton.JITFunction)  # TRITON_INTERPRET=1
        self.__dict__.update(values)
        self.kernel = kernel
        self.tile = tile
        self.constants = _Constants(values)
        self.variants: dict[tuple[Any, ...], Any] = {}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Variant(NamedTuple):
    """Everything that selects one binary."""

    config: Config
    dtypes: Sequence[torch.dtype | str | None]  # a descriptor's is its type in Triton's words
    aligned: bool  # every pointer, to 16 bytes
    strides: int  # how many stride arguments there are
    stride_multiple: int


def compile_variant(variant: Variant, target: Any = None) -> Any:
    """Build a variant for the current GPU, or ahead of time for a `GPUTarget`."""
    config, dtypes = variant.config, variant.dtypes
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(config.kernel.params):
        name = parameter.name
        if parameter.is_constexpr:
            signature[name], constants[name] = "constexpr", config.constants
        elif index >= len(dtypes):
            signature[name] = parameter.annotation_type
            if index < len(dtypes) + variant.strides:
                attributes[(index,)] = [["tt.divisibility", variant.stride_multiple]]
        elif (dtype := dtypes[index]) is None:
            signature[name], constants[name] = "constexpr", None  # type: ignore[assignment]
        elif isinstance(dtype, str):
            signature[name] = dtype
        else:
            signature[name] = _POINTER_TYPES[dtype]
            if variant.aligned:
                attributes[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(config.kernel, signature, constants, attributes)
    # Other kernels give each loop its own stages, but a matmul's nested loops share one pipeline.
    tile = config.tile
    options = {"num_warps": tile.warps, "num_stages": tile.stages if tile.depth else 1}
    return triton.compile(source, target, options)


def _with_storage(tensor: Any) -> Tensor:
    """Return a subclass's tensor once it is ready, or refuse a wrapper that has no storage."""
    tensor = waited(tensor)
    if has_no_memory(tensor):
        raise TypeError(f"tpnorm's kernels need plain tensors, got a {type(tensor).__name__}")
    return tensor


def type_of(operand: Any) -> torch.dtype | str | None:
    """Return what a `Variant` holds for a tensor, a descriptor or None."""
    if type(operand) is TensorDescriptor:
        return f"tensordesc<{_POINTER_TYPES[operand.base.dtype][1:]}{operand.block_shape}>"
    return None if operand is None else operand.dtype


def launch(
    config: Config,
    programs: int,
    device: int,
    tensors: Sequence[Any],
    strides: Sequence[int],
    scalars: Sequence[int | float],
) -> None:
    """Run `programs` programs on the current stream of GPU `device` (-1: the interpreter)."""
    if not programs:
        return
    if not _PLAIN.issuperset(map(type, tensors)):
        tensors = [t if type(t) in _PLAIN else _with_storage(t) for t in tensors]
    if device < 0 or config.interpreted:
        config.kernel[(programs,)](*tensors, *strides, *scalars, config.constants)
        return
    if device != current_gpu():
        with torch.cuda.device(device):
            launch(config, programs, device, tensors, strides, scalars)
        return

    if config.depth:  # only matmuls take descriptors, and the other kernels save this host time
        pointers = [t.data_ptr() if isinstance(t, Tensor) else t for t in tensors]
        dtypes, addresses = list(map(type_of, tensors)), [p for p in pointers if type(p) is int]
    else:
        addresses = pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    run = launcher(config, device, dtypes, gcd(16, *filter(None, addresses)) == 16, strides)
    run(programs, *pointers, *strides, *scalars)


def launcher(
    config: Config,
    device: int,
    dtypes: Sequence[torch.dtype | str | None],
    aligned: bool,
    strides: Sequence[int],
) -> Callable[..., None]:
    """Return `run(programs, *addresses, *strides, *scalars)`. `device` must be the current GPU."""
    multiple = gcd(8, *strides)
    key = (device, aligned, multiple, *dtypes)
    found = config.variants.get(key)
    if found is None:
        binary = compile_variant(Variant(config, dtypes, aligned, len(strides), multiple))
        found = config.variants[key] = _bind(binary, device)
    return found


def _bind(binary: Any, device: int) -> Callable[..., None]:
    """Return `run(programs, *arguments)` for a compiled kernel, by the quickest safe call."""
    if _knows_convention(triton.__version__):
        return _direct_call(binary, device)
    return _public_call(binary)


@functools.cache  # so that it warns once
def _knows_convention(version: str) -> bool:
    if ".".join(version.split(".")[:2]) in _DIRECT_CALL_RELEASES:
        return True
    warnings.warn(
        f"tpnorm knows how to launch kernels directly on Triton {', '.join(_DIRECT_CALL_RELEASES)}"
        f", but this is Triton {version}. It will use Triton's public call, which gives the same "
        "results and takes more host time.",
        stacklevel=1,
    )
    return False


def _direct_call(binary: Any, device: int) -> Callable[..., None]:
    """Launch as Triton's public call does, without its stream lookup and its profiler's hooks."""
    start = binary.run

    def run(programs: int, *arguments: Any) -> None:
        start(
            programs,  # the grid's x, y and z
            1,
            1,
            current_raw_stream(device),
            binary.function,
            binary.packed_metadata,
            None,  # the hooks' launch metadata
            None,  # the hook before the launch
            None,  # the hook after the launch
            *arguments,
            None,  # the place of the `Config`, which is compiled in
        )

    return run


def _public_call(binary: Any) -> Callable[..., None]:
    def run(programs: int, *arguments: Any) -> None:
        binary[programs, 1, 1](*arguments, None)  # None takes the place of the `Config`

    return run


@functools.cache
def chip(device: int) -> Chip:
    """Return what the rules in `tiles` need to know of GPU `device` (-1: the interpreter)."""
    if device < 0:
        return Chip(processors=2, shared_bytes=0, generation=9)
    properties = triton.runtime.driver.active.utils.get_device_properties(device)
    generation = 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]
    return Chip(properties["multiprocessor_count"], properties["max_shared_mem"], generation)


def as_rows(tensor: Tensor | None, width: int) -> tuple[Tensor | None, int]:
    """Return `tensor` with contiguous, evenly spaced rows, and their stride. It may be a copy."""
    if tensor is None or tensor.is_contiguous():
        return tensor, width
    rows = tensor.reshape(-1, width)
    if rows.stride(1) != 1 or rows.shape[0] == 1:
        return rows.contiguous(), width
    return rows, rows.stride(0)


def head_strides(tensors: Sequence[Tensor]) -> list[int]:
    """Return the first three strides of each `[batch, heads, sequence, head_dim]` tensor.

    A dimension of size 1 gets stride 0, since its arbitrary stride could spoil the alignment.
    """
    return [
        stride if size > 1 else 0
        for tensor in tensors
        for size, stride in zip(tensor.shape, tensor.stride()[:3], strict=False)
    ]
