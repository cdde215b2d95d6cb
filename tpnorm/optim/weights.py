"""Which of a model's parameters are Muon's, what their logical matrices are, and who has copies."""

from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tpnorm.layers.embedding import VocabParallelEmbedding
from tpnorm.layers.expert_weights import ExpertsGateUp, StackedWeight
from tpnorm.layers.linear import ColumnParallelLinear, RowParallelLinear
from tpnorm.layers.sublayer import Sublayer
from tpnorm.optim import transformers_names
from tpnorm.optim.pieces import Weight
from tpnorm.parallel.group import Group
from tpnorm.parallel.layout import sharding_of
from tpnorm.parallel.state import Entry, entries
from tpnorm.torch_internals import parameter_slots

_LINEARS = (nn.Linear, ColumnParallelLinear, RowParallelLinear)
_EMBEDDINGS = (nn.Embedding, VocabParallelEmbedding)


def muon_weights(model: nn.Module, dp_group: Group, without: set[Tensor]) -> dict[Tensor, Weight]:
    """Return the weights of the model's linear layers and experts, but not of its head."""
    found = {entry.tensor: entry for entry in reversed(list(entries(model)))}
    tables = (m for m in model.modules() if isinstance(m, _EMBEDDINGS))
    others = {*without, *_head(model), *(parameter_slots(m).get("weight") for m in tables)}
    replicas, weights = _replicas(model), {}
    for parameter, parts in _matrices(model, found).items():
        if parameter in others:
            continue
        name, _, layout, group, *_ = found[parameter]
        if parts is None:
            raise ValueError(
                f"{name} holds several matrices, in an order that Muon does not know: name it in "
                "`adamw`"
            )
        copies = _not_yet_covered([dp_group, *replicas.get(parameter, ())], parameter, group)
        weights[parameter] = Weight(name, layout, group, parts, copies)
    return weights


def _matrices(model: nn.Module, found: dict[Tensor, Entry]) -> dict[Tensor, tuple[int, ...] | None]:
    """Return the weights that hold matrices, each with the rows of those, or None if unknown."""
    matrices: dict[Tensor, tuple[int, ...] | None] = {}
    for module in model.modules():
        weight = parameter_slots(module).get("weight")
        if isinstance(module, (*_LINEARS, StackedWeight)) and weight is not None:
            layout = found[weight].layout
            count = 2 if isinstance(module, ExpertsGateUp) else 1
            equal_parts = (layout.shape[-2] // count,) * count
            matrices[weight] = layout.packing.parts if layout.packing else equal_parts
    for module in filter(transformers_names.is_of_transformers, model.modules()):
        for name, child in module.named_children():
            weight = parameter_slots(child).get("weight")
            if not isinstance(child, nn.Linear) or weight is None:
                continue
            rows = found[weight].layout.shape[0]
            matrices[weight] = transformers_names.parts_of_linear(module, name, rows)
            if name in transformers_names.ROUTERS:
                del matrices[weight]
        stacks = transformers_names.stacked_experts(module)
        shapes = {name: found[stack].layout.shape for name, stack in stacks.items()}
        for name, stack in stacks.items():
            matrices[stack] = transformers_names.parts_of_experts(name, shapes)
    return matrices


def _head(model: nn.Module) -> Iterator[Tensor | None]:
    """Yield the last linear's weight, if it follows an embedding or a list of layers, in none."""
    _, *modules = model.modules()  # the root may be a list of pipeline stages
    linears = [module for module in modules if isinstance(module, _LINEARS)]
    lists = [module for module in modules if isinstance(module, nn.ModuleList | nn.ModuleDict)]
    if linears and (lists or any(isinstance(module, _EMBEDDINGS) for module in modules)):
        layers = [*lists, *(module for module in modules if isinstance(module, Sublayer))]
        if not any(linears[-1] in layer.modules() for layer in layers):
            yield parameter_slots(linears[-1]).get("weight")


def _replicas(model: nn.Module) -> dict[Tensor, list[Group]]:
    """Return for each parameter the groups over which something in the model sums its gradient."""
    replicas: dict[Tensor, list[Group]] = {}
    for module in model.modules():
        sharding = sharding_of(module)
        if sharding is not None and sharding.cp.size > 1:
            for parameter in module.parameters():
                replicas.setdefault(parameter, []).append(sharding.cp)
        ddp = sharding.ddp() if sharding is not None and sharding.ddp is not None else module
        if isinstance(ddp, DistributedDataParallel):
            group = Group(ddp.process_group)
            for name, parameter in ddp.module.named_parameters():
                if name not in ddp.parameters_to_ignore:
                    replicas.setdefault(parameter, []).append(group)
    return replicas


def _not_yet_covered(groups: list[Group], parameter: Tensor, tp_group: Group) -> tuple[Group, ...]:
    """Return those of `groups` that add an axis to the grid of ranks that hold `parameter`."""
    covered, added = _peers(tp_group), []
    if isinstance(parameter, DTensor):
        covered |= set(parameter.device_mesh.mesh.flatten().tolist())
    for group in sorted(groups, key=lambda group: -group.size):
        if group.size > 1 and covered.isdisjoint(peers := _peers(group)):
            covered |= peers
            added.append(group)
    return tuple(added)


def _peers(group: Group) -> set[int]:
    """Return the other ranks of `group`, by their numbers in the world."""
    if group.size == 1:
        return set()
    return set(dist.get_process_group_ranks(group.process_group)) - {dist.get_rank()}
