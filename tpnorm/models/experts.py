"""What the decoder does for its sparse layers: the balancing loss, and the replay of a routing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from tpnorm.context.stripes import sum_over_stripes
from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.layers.routing import Routing, is_recorded, record_routing
from tpnorm.models.batch import Batch
from tpnorm.models.stage import layer_numbers
from tpnorm.ops.checks import check_ids, check_number

# One `[batch, length, top_k]` for each sparse layer, in a list or stacked.
Experts = Sequence[Tensor] | Tensor


def check_balancing(model: Any) -> None:
    """Refuse a balancing loss that the model cannot compute."""
    if not (model.config.output_router_logits and model._is_sparse):
        return
    check_number("router_aux_loss_coef", model.config.router_aux_loss_coef, 0)
    if model.stage is not None and model.stage.count > 1:
        raise ValueError(
            "the balancing loss pools the routers of all layers, which no stage has: set "
            "output_router_logits=False, in `overrides` for a pretrained model"
        )


def experts_by_layer(model: Any, experts: Experts, input_ids: Tensor) -> list[Tensor | None]:
    """Check a call's `experts`, and return those of each layer that the model or its stage has."""
    config = model._built_from
    if not isinstance(experts, list | tuple | Tensor):
        raise TypeError(f"experts must be a list of tensors, got {type(experts).__name__}")
    sparse, wanted = config.sparse_layers(), (*input_ids.shape, config.num_experts_per_tok)
    if len(experts) != len(sparse):
        raise ValueError(
            f"experts must have one tensor for each of the {len(sparse)} sparse layers, "
            f"got {len(experts)}"
        )
    by_number = {}
    for place, number in enumerate(sparse):
        by_number[number] = chosen = experts[place]
        check_ids("each of experts", chosen, input_ids.device)
        if chosen.shape != wanted:
            raise ValueError(
                f"each of experts must be [batch, length, top_k] = {wanted}, "
                f"got {tuple(chosen.shape)}"
            )
    count = config.num_hidden_layers
    numbers = range(count) if model.stage is None else layer_numbers(model.stage, count)
    return [by_number.get(number) for number in numbers]


@contextmanager
def recording(model: Any, batch: Batch, layers: slice) -> Iterator[None]:
    """Record the routing of the `layers` that run in the block, if the loss or a user needs it."""
    has_loss = batch.targets is not None and batch.read_out is None
    balances = has_loss and model.config.output_router_logits
    if not (balances or is_recorded(model)):
        yield
        return
    with record_routing(model) as routing:
        yield
    routing.set_row_length(batch.length)
    if balances:
        routing.require_graph(model)  # a reentrant checkpoint may be around these layers alone
        batch.routings[layers.start, layers.stop, layers.step] = routing


def with_balancing_loss(model: Any, loss: Tensor, batch: Batch) -> Tensor:
    """Add the balancing loss of the layers that have run, by this batch's share of the targets."""
    routing = Routing.joined(list(batch.routings.values())) if batch.routings else None
    if routing is None:
        return loss
    assert batch.targets is not None
    term = model.config.router_aux_loss_coef * routing.balancing_loss()
    if batch.divisor is not None:
        own = (batch.targets != IGNORE_INDEX).sum().to(term.dtype)
        term = term * sum_over_stripes(own, model._sharding.cp) / batch.divisor
    return loss + term
