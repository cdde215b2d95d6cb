"""Splits the work of TRL's fused head over the ranks.

TRL calls `model(..., labels=labels, fused_lm_head=True)`. That runs the backbone, and scores the
labelled tokens with the weight of `get_output_embeddings()`, which it takes for whole. Here each
rank gathers that weight and keeps only its share of the labels. So TRL's own kernel, with all its
options, does `1 / tp` of the work. Its results are zero at the other tokens, so a sum joins them.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.hf.parallelize.split_tensor import whole
from tpnorm.hf.whole import group_of, parallelized_part
from tpnorm.parallel.collectives import copy_to_group, gather_sequence, pad_end, reduce_from_group
from tpnorm.parallel.group import Group, chunk_range
from tpnorm.parallel.parameters import to_local
from tpnorm.torch_internals import parameter_slots


def split_fused_head(model: nn.Module) -> None:
    """Give a parallelized `model`, or PEFT's wrapper of one, the hooks. They stay on it."""
    group = group_of(model)
    if group is not None and group.size > 1 and "_tpnorm_fused_head" not in vars(model):
        hooks = model.__dict__["_tpnorm_fused_head"] = _Hooks(group)
        model.register_forward_pre_hook(hooks.before, with_kwargs=True)
        model.register_forward_hook(hooks.after, with_kwargs=True, always_call=True)


def _active_head(language_model: Any) -> nn.Module:
    """Return the head, or the copy of it that PEFT's `modules_to_save` has put in its place."""
    head = language_model.get_output_embeddings()
    if not hasattr(head, "modules_to_save"):
        return head
    active = [name for name in head.active_adapters if name in head.modules_to_save]
    has_copy = active and not head.disable_adapters
    return head.modules_to_save[active[0]] if has_copy else head.original_module


def _gathered(head: Any, name: str, group: Group) -> Tensor | None:
    """Return a whole parameter of the head. Backward sums the ranks' gradients of it."""
    parameter = parameter_slots(head).get(name)
    if parameter is None:
        return None
    if isinstance(parameter, DTensor) and parameter.device_mesh != group.mesh:
        raise ValueError("TRL never calls the head, so it cannot be an FSDP2 unit of its own")
    local, layout = to_local(parameter), head._sharding.layouts[name]
    if layout.dim is None:
        return copy_to_group(local, group)
    vocabulary, *rest = layout.shape
    most = len(chunk_range(vocabulary, group.size, 0))
    padded = (
        pad_end(local, 0, most) if len(local) else torch.cat([local, local.new_zeros(most, *rest)])
    )
    return gather_sequence(padded, group, grad="sum", length=vocabulary)


class _Hooks:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.undo = ExitStack()  # what `before` has changed for the length of one call

    def before(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Keep every `tp`-th label, and give TRL the whole head."""
        if not kwargs.get("fused_lm_head"):
            return None
        group, kwargs = self.group, dict(kwargs)
        name = "labels" if kwargs.get("shift_labels") is None else "shift_labels"
        labels = kwargs[name]
        position = (labels != IGNORE_INDEX).flatten().cumsum(0).view_as(labels)
        kwargs[name] = labels.masked_fill(position % group.size != group.rank, IGNORE_INDEX)

        language_model = parallelized_part(model)
        head = _active_head(language_model)

        def gather_head() -> nn.Module:  # TRL asks after the backbone, when its peak has passed
            gathered: Any = nn.Module()
            gathered.weight, gathered.bias = (
                _gathered(head, key, group) for key in ("weight", "bias")
            )
            return gathered

        language_model.__dict__["get_output_embeddings"] = gather_head
        self.undo.callback(language_model.__dict__.pop, "get_output_embeddings")
        self.undo.enter_context(language_model.base_model.register_forward_hook(self._sum_dhidden))
        return args, kwargs

    def _sum_dhidden(self, backbone: nn.Module, args: Any, output: Any) -> None:
        output.last_hidden_state = copy_to_group(whole(output.last_hidden_state), self.group)

    def after(self, model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Join the ranks' results. `output` is None if the call has raised."""
        self.undo.close()
        if output is None or not kwargs.get("fused_lm_head"):
            return
        own_sum, own_count = output.log_probs.sum(), output.label_mask.sum()
        for name, own in list(output.items()):
            if name not in ("loss", "aux_loss"):  # the others have a value for each token
                summable = own if own.is_floating_point() else own.int()
                output[name] = reduce_from_group(summable, self.group).to(own.dtype)
        items = kwargs.get("num_items_in_batch")
        own_count = own_count.clamp(min=1) if items is None else items
        count = output.label_mask.sum().clamp(min=1) if items is None else items
        router_loss = output.loss + own_sum / own_count
        output["loss"] = router_loss - output.log_probs.sum() / count
