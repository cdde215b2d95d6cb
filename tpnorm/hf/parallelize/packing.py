"""Finds out whether a model keeps packed documents apart, and refuses them if it does not.

That depends on the kernels that are installed and on how the batch marks its documents. DeltaNet's
PyTorch path, for one, carries its state from each document into the next.
"""

import inspect
import itertools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tpnorm.hf.parallelize.twin import Twin, differs, first_tensor

# For each set of marks that a batch has besides `position_ids`, the module that mixes documents.
Leaks = Mapping[frozenset[str], str]
_MARKS = ("cu_seq_lens_q", "seq_idx", "attention_mask")
_LENGTHS = (3, 4)


def _arguments(marks: frozenset[str], device: torch.device) -> dict[str, Any]:
    """Describe two documents as transformers' collators do."""
    document = torch.tensor([i for i, n in enumerate(_LENGTHS) for _ in range(n)], device=device)
    positions = torch.cat([torch.arange(n, device=device) for n in _LENGTHS])
    arguments: dict[str, Any] = {"position_ids": positions[None]}
    if "cu_seq_lens_q" in marks:
        ends = torch.tensor([0, _LENGTHS[0], sum(_LENGTHS)], dtype=torch.int32, device=device)
        arguments |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
        arguments |= {"max_length_q": max(_LENGTHS), "max_length_k": max(_LENGTHS)}
    if "seq_idx" in marks:
        arguments["seq_idx"] = document[None].int()
    if "attention_mask" in marks:
        hidden = ~(document[:, None] == document).tril()
        arguments["attention_mask"] = hidden[None, None] * torch.finfo(torch.float32).min
    return arguments


@torch.no_grad()
def _first_leak(twin: Twin, sublayers: list[nn.Module], marks: frozenset[str]) -> str | None:
    """Change the first document, and name the first sublayer whose second one changes too."""
    ids = twin.ids(1, sum(_LENGTHS))
    runs: list[dict[nn.Module, Tensor]] = []
    changed = torch.cat([ids[:, : _LENGTHS[0]] + 1, ids[:, _LENGTHS[0] :]], 1)

    def note(module: nn.Module, args: Any, output: Any) -> None:
        tensor = first_tensor(output)
        if tensor is not None and tensor.shape[:2] == ids.shape:
            runs[-1][module] = tensor[:, _LENGTHS[0] :].clone()

    with ExitStack() as hooks:
        for module in sublayers:
            hooks.enter_context(module.register_forward_hook(note))
        for row in (ids, changed):
            runs.append({})
            try:
                twin.run(row, **_arguments(marks, ids.device))
            except Exception:  # the model does not take such a batch, and will say so itself
                return None
    mixers = (module for module, out in runs[0].items() if differs(runs[1].get(module, out), out))
    return next((type(module).__name__ for module in mixers), None)


def find_leaks(twin: Twin, layers: list[nn.Module]) -> Leaks:
    sublayers = [module for layer in layers for module in (*layer.children(), layer)]
    twin.model.eval()
    if _first_leak(twin, sublayers, frozenset()) is None:
        return {}
    sets = [frozenset(s) for n in range(len(_MARKS) + 1) for s in itertools.combinations(_MARKS, n)]
    return {marks: mixer for marks in sets if (mixer := _first_leak(twin, sublayers, marks))}


def _is_packed(given: Mapping[str, Any]) -> bool:
    ends, documents = given.get("cu_seq_lens_q"), given.get("seq_idx")
    positions, mask = given.get("position_ids"), given.get("attention_mask")
    if isinstance(documents, Tensor) and (documents.diff(dim=-1) != 0).any():
        return True
    tokens = (
        given.get("input_ids") if given.get("input_ids") is not None else given.get("inputs_embeds")
    )
    if isinstance(ends, Tensor) and tokens is not None and len(ends) - 1 > len(tokens):
        return True
    if not isinstance(positions, Tensor):
        return False
    if positions.dim() == 3:  # the first has the text's positions, or the times
        positions = positions[0]
    restarts = (positions.diff(dim=-1) < 0) | (positions[..., 1:] == 0)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        real = mask[:, -positions.shape[-1] :].to(positions.device) != 0
        restarts = restarts & real[:, 1:] & real[:, :-1]
    return bool(restarts.any())


def refuse_leaks(model: nn.Module, leaks: Leaks, args: Any, kwargs: Mapping[str, Any]) -> None:
    """Raise if this call has packed documents that the model would mix."""
    if not leaks:
        return
    given = dict(kwargs)
    if args:
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        given |= dict(zip(names, args, strict=False))
    marks = {name for name in _MARKS if given.get(name) is not None}
    mask = given.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:  # it marks padding, and no documents
        marks.remove("attention_mask")
    mixer = leaks.get(frozenset(marks))
    if mixer is not None and _is_packed(given):
        enough = [name for name in _MARKS[:2] if frozenset(_MARKS[:2]) not in leaks]
        advice = f", or mark the documents with {' and '.join(enough)}" if enough else ""
        raise ValueError(
            f"this batch packs several documents into a row, but {mixer} would let each see those "
            f"before it: give each document a row of its own{advice}"
        )
