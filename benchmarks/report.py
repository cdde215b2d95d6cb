"""Progress lines, a case's table, and the record of what a run was measured on."""

import platform
import time
from importlib import metadata

import torch

from benchmarks.case import Case, Curves, Record
from benchmarks.timing import ON_GPU

_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "peft",
    "liger-kernel",
    "flash-attn",
    "megatron-core",
    "torchao",
)
_START = time.monotonic()

# Each figure's heading and format. A table has those that any of its stacks has.
_COLUMNS = {
    "wall_ms": ("wall ms", ".2f"),
    "wall_us": ("wall us", ".1f"),
    "wall_ratio": ("ratio", ".3f"),
    "wall_noise": ("+-", ".3f"),
    "of_ceiling": ("of the ceiling", ".1%"),
    "ceiling_tb_per_second": ("of TB/s", ".2f"),
    "tokens_per_second": ("tokens/s", ",.0f"),
    "host_ms": ("host ms", ".2f"),
    "gpu_ms": ("GPU ms", ".2f"),
    "gpu_ms_ratio": ("ratio", ".3f"),
    "other_ms": ("other ms", ".2f"),
    "launches": ("launches", "d"),
    "peak_gib": ("peak GiB", ".3f"),
    "peak_gib_ratio": ("ratio", ".3f"),
    "peak_of_a_token": ("B a token", ",.0f"),
    "whole_peak_gib": ("with weights", ".3f"),
    "saved_bytes": ("saved B", ",.0f"),
    "collectives": ("collectives", "d"),
    "collective_mib": ("their MiB", ".2f"),
    "gradient_gap": ("gradient gap", ".3f"),
    "checkpoint_gib": ("checkpoint GiB", ".2f"),
    "stop_ms": ("stop ms", ",.0f"),
    "step_before_ms": ("step ms: before", ".1f"),
    "step_after_ms": ("after", ".1f"),
    "left_to_write_ms": ("then left to write ms", ",.0f"),
    "last_fifth": ("loss, last fifth", ".4f"),
    "last_fifth_rise": ("over the first", "+.2%"),
    "largest_gap": ("largest gap", ".2%"),
    "held_out_before": ("held out: before", ".4f"),
    "held_out": ("after", ".4f"),
    "held_out_in_bf16": ("after, in bf16", ".4f"),
}


def progress(message: str) -> None:
    """Print a line with the seconds since the start."""
    print(f"[{time.monotonic() - _START:4.0f} s] {message}", flush=True)


def environment() -> Record:
    """The device, and the versions of everything that is timed."""
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    found = {"device": device, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def problem(result: Record) -> str | None:
    """Why a stack has no figures, if so."""
    if "error" in result:
        return f"FAILED: {result['error']}"
    return f"MISSING: {result['missing']}" if "missing" in result else None


def _in_microseconds(result: Record) -> Record:
    """A kernel's figures. Its host time is only that of launching a graph."""
    shown = {key: value for key, value in result.items() if not key.endswith("_ms")}
    return shown | ({"wall_us": result["wall_ms"] * 1e3} if "wall_ms" in result else {})


def table(name: str, case: Case | Curves, results: dict[str, Record]) -> str:
    """A line of aligned figures for each stack, and then those that are missing or failed."""
    problems = [f"{stack} {why}" for stack, result in results.items() if (why := problem(result))]
    shown = {stack: result for stack, result in results.items() if not problem(result)}
    if isinstance(case, Case) and case.best:
        first, *others = shown or [""]
        others.sort(key=lambda stack: shown[stack].get("wall_ms", 0))
        shown = {stack: shown[stack] for stack in [first, *others[: case.best]] if stack}
    if isinstance(case, Case) and case.is_kernel:
        shown = {stack: _in_microseconds(result) for stack, result in shown.items()}

    columns = [["", *shown]]
    for key, (heading, spec) in _COLUMNS.items():
        cells = [format(result[key], spec) if key in result else "-" for result in shown.values()]
        if any(key in result for result in shown.values()):
            columns.append([heading, *cells])
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    return "\n".join(["", f"{name}: {case.title}", *lines, *problems, ""])
