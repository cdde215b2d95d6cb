"""A decoder as one stage of a pipeline: which parts it has, and how a call gets its input.

Every stage takes the whole micro-batch by keyword, and so knows its padding and documents. One
tensor passes between two stages: this rank's tokens of the residual stream.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from tpnorm.layers.base import Device
from tpnorm.layers.block import AddWithoutNorm
from tpnorm.models.batch import Batch
from tpnorm.models.config import LlamaConfig
from tpnorm.ops.checks import check_integer
from tpnorm.parallel.parameters import seeds_drawn_by, skip_seeds
from tpnorm.parallel.pipelining import Stage
from tpnorm.torch_internals import child_slots, forward_dtype

NEEDS_WHOLE_BATCH = (
    "every stage needs the whole batch, for its padding and documents: call "
    "schedule.step(input_ids=ids, ...) with the same keywords on all of them"
)


def check_stage(stage: Any, config: LlamaConfig) -> Stage | None:
    """Return the constructor's `stage` as a `Stage`, once it is seen to fit the config."""
    if stage is None:
        return None
    if not isinstance(stage, tuple | list) or len(stage) != 2:
        raise TypeError(f"stage must be a pair (index, count), got {stage!r}")
    index, count = stage
    check_integer("the index in stage", index, 0)
    check_integer("the count in stage", count)
    if index >= count:
        raise ValueError(f"stage is (index, count), whose index must be below its count: {stage}")
    if count > config.num_hidden_layers:
        raise ValueError(f"{count} stages are too many for {config.num_hidden_layers} layers")
    if count > 1 and config.tie_word_embeddings:
        raise ValueError(
            "tied embeddings cannot be split into stages, since the first and the last would each "
            "train a copy: set tie_word_embeddings=False, in `overrides` for a pretrained model"
        )
    return Stage(index, count)


def layer_numbers(stage: Stage, layers: int) -> range:
    """Return a stage's layers. Spare ones go to the first stages, as the last has the head."""
    each, spare = divmod(layers, stage.count)
    start, stop = (index * each + min(index, spare) for index in (stage.index, stage.index + 1))
    return range(start, stop)


class StageLayers(nn.ModuleList):
    """A stage's layers, which are named and indexed by their numbers in the whole model."""

    def __init__(self, numbered: Iterable[tuple[int, nn.Module]] = ()) -> None:
        super().__init__()
        for number, layer in numbered:
            self.add_module(str(number), layer)

    def _name(self, number: int) -> str:
        names = list(child_slots(self))
        if number >= 0 and str(number) not in names:
            raise IndexError(f"this stage has layers {names[0]} to {names[-1]}, and not {number}")
        return names[number] if number < 0 else str(number)

    def __getitem__(self, number: Any) -> Any:
        if not isinstance(number, slice):
            return child_slots(self)[self._name(number)]
        numbered = [(int(name), layer) for name, layer in child_slots(self).items()]
        wanted = range(numbered[-1][0] + 1)[number]
        return StageLayers(pair for pair in numbered if pair[0] in wanted)

    def __setitem__(self, number: int, layer: nn.Module) -> None:
        self.add_module(self._name(number), layer)

    def __repr__(self) -> str:
        return nn.Module.__repr__(self)  # a list's would number the layers from 0


def keep_own_parts(model: Any, options: dict[str, Any], device: Device) -> None:
    """Cut a whole decoder on the meta device down to its stage, and initialise that on `device`.

    On all stages but the last, `norm` only does the dropout and the residual add that a layer
    leaves to the next. `options` are those of the decoder's norms.
    """
    stage, layers = model.stage, list(model.layers)
    own = layer_numbers(stage, len(layers))
    before, after = layers[: own.start], layers[own.stop :]
    model.layers = StageLayers((number, layers[number]) for number in own)
    model._windows = model._windows[own.start : own.stop]
    if not stage.is_first:
        before.append(model.embedding)
        model.embedding = None
        layers[own.start].attention.add_norm.dropout_p = 0.0
    if not stage.is_last:
        after += model.norm, model.head
        model.norm, model.head = closing_add(model._built_from, options), None
    model._seeds_of_other_stages = seeds_drawn_by(before), seeds_drawn_by(after)
    mesh = model._group.mesh
    if device is None:
        device = torch.get_default_device()
        device = mesh.device_type if mesh is not None and device.type == "cpu" else device
    if torch.device(device).type != "meta":
        if mesh is not None and torch.device(device).type != mesh.device_type:
            raise ValueError(
                f"device is {device}, but tp_group is a mesh of {mesh.device_type} devices"
            )
        model.to_empty(device=device).reset_parameters()


def closing_add(config: LlamaConfig, options: dict[str, Any]) -> AddWithoutNorm:
    dtype = torch.float32 if config.residual_in_fp32 else None
    return AddWithoutNorm(
        config.hidden_size, dropout_p=config.residual_dropout, residual_dtype=dtype, **options
    )


@contextmanager
def seeded_as_whole(model: Any) -> Iterator[None]:
    """A block in which a stage draws the initial weights that it has in the whole model."""
    is_meta = next(model.parameters()).is_meta
    before, after = (0, 0) if is_meta else model._seeds_of_other_stages
    skip_seeds(before)
    yield
    skip_seeds(after)


def name_received_tensor(
    stage: Stage, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return a call's arguments as keywords. A schedule passes `hidden` by position."""
    if len(args) > 1:
        raise TypeError(f"a stage takes one tensor by position, got {len(args)} arguments")
    if args:
        is_hidden = not stage.is_first and "hidden" not in kwargs
        if (name := "hidden" if is_hidden else "input_ids") in kwargs:
            raise TypeError("the stage got input_ids twice: pass them by keyword alone")
        kwargs = {name: args[0], **kwargs}
    if "input_ids" not in kwargs:
        raise TypeError(NEEDS_WHOLE_BATCH)
    return kwargs


def as_layer_inputs(model: Any, hidden: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Return the `(x, residual)` of a stage's first layer."""
    config, tokens = model._built_from, list(batch.input_ids.shape)
    tokens[model.seq_dim] //= model._group.size if model.sequence_parallel else 1
    wanted = (*tokens, config.hidden_size)
    if not isinstance(hidden, Tensor) or hidden.shape != wanted:
        raise ValueError(
            f"stage {model.stage.index} needs the output of the stage before it as `hidden`, of "
            f"shape {wanted}, got {tuple(hidden.shape) if isinstance(hidden, Tensor) else hidden}"
        )
    if config.residual_in_fp32 and hidden.dtype is not torch.float32:
        raise ValueError(
            f"with residual_in_fp32, `hidden` must be float32, got {hidden.dtype}: if the stage is "
            "an FSDP2 unit, give its MixedPrecisionPolicy cast_forward_inputs=False"
        )
    layer = next(iter(model.layers))
    unit = next((inner for inner in layer.modules() if isinstance(inner, FSDPModule)), None)
    dtype = (unit and forward_dtype(unit)) or next(layer.parameters()).dtype
    if hidden.itemsize > dtype.itemsize:  # a norm's output takes the dtype of x
        return torch.zeros_like(hidden, dtype=dtype), hidden
    return hidden, None
