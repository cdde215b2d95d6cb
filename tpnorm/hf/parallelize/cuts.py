"""The ways in which a sublayer might be cut, by heads or by features.

These are guesses from its shapes and from the names that transformers' models use. A wrong one does
no harm, since `rehearsal.py` tries each.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from tpnorm.hf.parallelize.parameters import Cut
from tpnorm.hf.parallelize.trace import Dataflow, Run, Unsplittable
from tpnorm.parallel.group import chunk_range
from tpnorm.parallel.heads import Heads

_HEADS = ("num_v_heads", "num_heads", "num_attention_heads", "n_heads", "n_head", "num_q_heads")
_KV_HEADS = ("num_k_heads", "num_key_value_heads", "num_kv_heads", "kv_heads")
_WIDTHS = ("value_dim", "all_head_size", "inner_dim", "embed_dim", "hidden_size", "split_size")
_KV_WIDTHS = ("key_dim", "kv_dim")
_KEY_OR_VALUE = re.compile(r"(k|v|key|value|kv)(_proj|_lin)?$")


class SublayerCut(NamedTuple):
    """One way to split a sublayer."""

    columns: dict[nn.Module, Cut]  # of the output features; those of the readers come first
    second: list[nn.Module]  # the columns that read a latent, and so need no gather
    shared: list[nn.Module]  # readers whose whole output every rank needs
    row: nn.Module
    row_cut: Cut
    inner: dict[tuple[nn.Module, str], Cut | None]  # the other parameters between those linears
    split_norms: dict[nn.Module, nn.Module]  # each norm across heads, and the linear before it
    attributes: dict[tuple[nn.Module, str], tuple[Any, ...]]  # such as `num_heads`, for each rank
    heads: Cut | None  # of the query heads, if it is cut by heads
    kv_heads: Cut | None


class _OwnConfig:
    """A config with this rank's numbers of heads, for the one module that reads them there."""

    def __init__(self, config: Any, changes: dict[str, int]) -> None:
        vars(self).update(changes, whole_config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "whole_config":  # as while it is copied
            raise AttributeError(name)
        return getattr(self.whole_config, name)


def attribute(module: Any, name: str, value: Any) -> Any:
    """Return what to set for one rank's entry of `SublayerCut.attributes`."""
    return _OwnConfig(module.config, value) if name == "config" else value


class _Units(NamedTuple):
    """A count of heads or features, and which of them each rank takes."""

    total: int
    by_rank: list[Sequence[int]]


def _cut(parts: Sequence[tuple[_Units, int]], dim: int = 0) -> Cut:
    """Cut a dimension that holds `parts` one after the other, each with a width for each unit."""
    by_rank = []
    for rank in range(len(parts[0][0].by_rank)):
        runs: list[range] = []
        offset = 0
        for units, width in parts:
            for unit in units.by_rank[rank]:
                start = offset + unit * width
                first = runs.pop().start if runs and runs[-1].stop == start else start
                runs.append(range(first, start + width))
            offset += units.total * width
        by_rank.append(tuple(runs))
    return Cut(dim, tuple(by_rank))


def _features(widths: Sequence[int], ranks: int, dim: int = 0, each: int = 1) -> Cut:
    """Cut each of some consecutive parts as `torch.chunk` does, in units of `each` indices."""
    starts = [sum(widths[:index]) for index in range(len(widths))]
    by_rank = []
    for rank in range(ranks):
        runs = [
            (s, chunk_range(w // each, ranks, rank)) for s, w in zip(starts, widths, strict=True)
        ]
        by_rank.append(tuple([range(s + r.start * each, s + r.stop * each) for s, r in runs]))
    return Cut(dim, tuple(by_rank))


def _number(module: nn.Module, names: Sequence[str]) -> int | None:
    values = (vars(part).get(name) for part in module.modules() for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def _head_counts(module: nn.Module, row: Any) -> tuple[int, int] | None:
    heads = _number(module, _HEADS)
    if heads is None:
        head_dim = _number(module, ("v_head_dim", "head_dim", "head_size"))
        heads = None if head_dim is None else row.in_features // head_dim
    if not heads or row.in_features % heads:
        return None
    groups = _number(module, ("num_key_value_groups",))
    kv_heads = heads // groups if groups else _number(module, _KV_HEADS) or heads
    return (heads, kv_heads) if kv_heads and heads % kv_heads == 0 else None


def _by_heads(
    module: nn.Module, flow: Dataflow, counts: tuple[int, int], ranks: int, in_parts: bool
) -> tuple[dict[Any, Cut], _Units, _Units]:
    """Return the cuts of the columns. With `in_parts`, a joint linear gives `[q | k | v]`."""
    split = Heads(*counts, head_dim=1, ranks=ranks)
    queries = _Units(counts[0], [split.queries(rank) for rank in range(ranks)])
    keys = _Units(counts[1], [split.kv(rank) for rank in range(ranks)])
    names = {part: name.rpartition(".")[2] for name, part in module.named_modules()}
    head_dim, columns = flow.row.in_features // queries.total, {}
    for linear in (*flow.readers, *flow.second):
        width, name = linear.out_features, names[linear]
        is_joint = "qkv" in name.lower() or name in ("query_key_value", "c_attn")
        if linear in flow.latents:
            continue
        if is_joint and in_parts:
            key_dim, rest = divmod(width - queries.total * head_dim, 2 * keys.total)
            parts = [(keys, key_dim), (keys, key_dim)]
            # DeltaNet has more heads of values than of queries and keys.
            parts.insert(2 if hasattr(module, "num_k_heads") else 0, (queries, head_dim))
            if key_dim > 0 and not rest:
                columns[linear] = _cut(parts)
            continue
        units = keys if is_joint or _KEY_OR_VALUE.match(name) else queries
        if width % units.total == 0:
            columns[linear] = _cut([(units, width // units.total)])
    return columns, queries, keys


def _head_attributes(
    module: nn.Module, queries: _Units, keys: _Units, changes_all: bool
) -> dict[tuple[nn.Module, str], tuple[Any, ...]]:
    found: dict[tuple[nn.Module, str], tuple[Any, ...]] = {}
    widths = _WIDTHS if changes_all else _WIDTHS[:3]
    for part in module.modules():
        for units, names in ((queries, _HEADS + widths), (keys, _KV_HEADS + _KV_WIDTHS)):
            for name in names:
                value = vars(part).get(name)
                if type(value) is int and value % units.total == 0:
                    found[part, name] = tuple(
                        [value // units.total * len(u) for u in units.by_rank]
                    )
        if changes_all and "config" in vars(part):
            found[part, "config"] = tuple(
                {"num_attention_heads": len(q), "num_key_value_heads": len(k)}
                for q, k in zip(queries.by_rank, keys.by_rank, strict=True)
            )
        if "num_key_value_groups" in vars(part):
            pairs = zip(queries.by_rank, keys.by_rank, strict=True)
            found[part, "num_key_value_groups"] = tuple([len(q) // len(k) for q, k in pairs])
    return found


def _complete(
    module: nn.Module,
    seen: Run,
    flow: Dataflow,
    columns: dict[Any, Cut],
    row_cut: Cut,
    attributes: dict[tuple[nn.Module, str], tuple[Any, ...]],
    heads: Sequence[Cut] = (),
) -> SublayerCut:
    """Given the cuts of the linears, find those of the other inner parameters."""
    ranks, attributes = range(len(row_cut.runs)), dict(attributes)
    outputs = {seen.steps[linear].output: linear for linear in columns}
    norms = {m: step.input for m, step in seen.steps.items() if not isinstance(m, nn.Linear)}
    split_norms = {norm: outputs[x] for norm, x in norms.items() if x in outputs}
    by_size = {flow.row.in_features: row_cut._replace(dim=0)}
    by_size |= {linear.out_features: cut for linear, cut in columns.items()}
    by_size |= {cut.runs[-1][-1].stop: cut for cut in heads}
    inner: dict[tuple[nn.Module, str], Cut | None] = {}
    for part in module.modules():
        for name, parameter in part.named_parameters(recurse=False):
            if parameter not in flow.inner:
                continue
            cut = None
            if part in split_norms:
                cut = columns[split_norms[part]]
            elif parameter.dim() and (
                part is module or isinstance(part, nn.Conv1d) or parameter.dim() > 1
            ):
                cut = by_size.get(len(parameter))
            inner[part, name] = cut
            if cut is not None and isinstance(part, nn.Conv1d):
                attributes[part, "groups"] = tuple([cut.width(rank) for rank in ranks])
    shared = [linear for linear in flow.readers if linear not in columns]
    query_cut, key_cut = heads or (None, None)
    return SublayerCut(
        columns,
        flow.second,
        shared,
        flow.row,
        row_cut,
        inner,
        split_norms,
        attributes,
        query_cut,
        key_cut,
    )


def candidates(module: nn.Module, seen: Run, flow: Dataflow, ranks: int) -> Iterator[SublayerCut]:
    """Yield the ways to split the sublayer, the likeliest first."""
    width: Any = flow.row.in_features
    counts = _head_counts(module, flow.row)
    if counts is not None and counts[0] >= ranks:
        for changes_all in (False, True):
            for in_parts in (True, False):
                columns, queries, keys = _by_heads(module, flow, counts, ranks, in_parts)
                if not columns or not all([linear in columns for linear in flow.second]):
                    continue
                attributes = _head_attributes(module, queries, keys, changes_all)
                row_cut = _cut([(queries, width // queries.total)], dim=1)
                heads = _cut([(queries, 1)]), _cut([(keys, 1)])
                yield _complete(module, seen, flow, columns, row_cut, attributes, heads)

    linears: list[Any] = [m for m in (*flow.readers, *flow.second) if m not in flow.latents]
    if chunk_range(width, ranks, ranks - 1) and all([m.out_features % width == 0 for m in linears]):
        by_part = {m: _features([width] * (m.out_features // width), ranks) for m in linears}
        mixed = {
            m: _features([m.out_features], ranks, each=m.out_features // width) for m in linears
        }
        for columns in (by_part, mixed):
            yield _complete(module, seen, flow, columns, _features([width], ranks, dim=1), {})
    if counts is not None and counts[0] < ranks:
        raise Unsplittable(f"it has {counts[0]} heads for {ranks} ranks")
