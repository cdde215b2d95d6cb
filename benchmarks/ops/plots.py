"""Plot a run's JSON: ``python -m benchmarks.ops.plots DIR/ops.json [--out DIR]``."""

import argparse
import json
from pathlib import Path

from benchmarks.ops.cases import BY_TOKENS, BY_WIDTH, PLOTTED_OP
from benchmarks.ops.summary import share_of_ceiling
from benchmarks.report import Record

_COLOURS = {
    "tpnorm": "#d55e00",
    "eager": "#777777",
    "compiled": "#0072b2",
    "liger": "#009e73",
    "flash-attn": "#cc79a7",
}


def _plot(record: Record, cases: list[Record], ticks: list[str], label: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for impl in record["impls"]:
        shares = [share_of_ceiling(record, case, impl) or float("nan") for case in cases]
        weight = 2.5 if impl == "tpnorm" else 1.2
        axes.plot(ticks, shares, marker="o", linewidth=weight, color=_COLOURS[impl], label=impl)
    axes.set_title(
        f"Dropout + add + RMSNorm, forward + backward, bf16\n{record['environment']['gpu']}"
    )
    axes.set_xlabel(label)
    axes.set_ylabel(f"Share of the {record['ceiling_bytes_per_s'] / 1e12:.2f} TB/s ceiling")
    axes.set_ylim(0, max(1.0, axes.get_ylim()[1]))
    axes.yaxis.set_major_formatter(PercentFormatter(1.0))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower center", ncols=len(record["impls"]), frameon=False)
    figure.savefig(path, dpi=130)


def draw(record: Record, out: Path) -> None:
    """Write ``ops_by_width.png`` and ``ops_by_tokens.png``, where the run has their shapes."""
    found = {(c["rows"], c["width"]): c for c in record["cases"] if c["op"] == PLOTTED_OP}
    out.mkdir(parents=True, exist_ok=True)
    for name, shapes, tick, label in (
        ("width", BY_WIDTH, "{width}\n({rows})", "Width (tokens)"),
        ("tokens", BY_TOKENS, "{rows}", f"Tokens, at width {BY_TOKENS[0][1]}"),
    ):
        cases = [found[shape] for shape in shapes if shape in found]
        if len(cases) > 1:
            ticks = [tick.format(**case) for case in cases]
            _plot(record, cases, ticks, label, out / f"ops_by_{name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--out", type=Path, help="default: beside the JSON")
    args = parser.parse_args()
    draw(json.loads(args.json.read_text()), args.out or args.json.parent)


if __name__ == "__main__":
    main()
