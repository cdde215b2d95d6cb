"""Sweep transformers' causal language models on CPU ranks, and count how `parallelize` does.

    torchrun --nproc-per-node 2 -m benchmarks.families [FAMILY ...]

A family is right if its loss, logits and gradients are those of one process, and so are the logits
of `generate`, where the plain model can generate. Each verdict is printed as soon as it is known.

Rounding can move one value across a kink, such as ReLU's, which changes the gradients. So a family
that is off gets one other batch, and its line shows both results.
"""

import argparse
import collections
import copy
import time
import warnings
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tpnorm
from benchmarks.families.tiny import Results, generated_logits, tiny_batch, tiny_model
from tpnorm.hf.parallelize.plan import NOT_RUN

TOLERANCE = 1e-3
LENGTH = 71  # beyond the input that `parallelize` tries, and beyond a chunk of DeltaNet


def judge(family: str, mesh: Any, seed: int) -> tuple[str, str]:
    """Return what became of the family on this rank, and the details."""
    batch = tiny_batch("cpu", length=LENGTH, seed=seed) | {"use_cache": False}
    try:
        model = tiny_model(family)
        plain = copy.deepcopy(model)  # some models change themselves as they run
        expected = Results(plain, batch)
        if not all(tensor.isfinite().all() for tensor in expected.values()):
            raise ValueError("its results are not finite")
    except Exception as failure:
        return "does not build", repr(failure)
    with suppress(Exception):
        expected["generated"] = generated_logits(plain)
    try:
        tpnorm.parallelize(model, mesh)
    except ValueError as refusal:
        return "refused", str(refusal)
    try:
        results = Results(model, batch)
        if "generated" in expected:
            results["generated"] = generated_logits(model)
    except Exception as failure:
        return "FAILS", repr(failure)
    error, name = results.largest_error(expected)
    if not error <= TOLERANCE:
        return "WRONG", f"{name} is off by {error:.1e}"
    whole = {
        n.rpartition(".")[2]: why for n, why in model.whole_sublayers.items() if why != NOT_RUN
    }
    details = f"{error:.0e} {'' if 'generated' in expected else 'without generate '}{whole or ''}"
    return "right, partly whole" if whole else "right, split throughout", details


def worst_verdict(family: str, mesh: Any, seed: int) -> tuple[str, str]:
    by_rank: list[Any] = [None] * mesh.size()
    dist.all_gather_object(by_rank, judge(family, mesh, seed))
    return min(by_rank)  # the verdicts in capitals come first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    counts: collections.Counter[str] = collections.Counter()
    for family in options.families:
        start = time.process_time()
        verdict, details = worst_verdict(family, mesh, seed=1)
        if verdict == "WRONG":
            verdict, again = worst_verdict(family, mesh, seed=2)
            details = f"{details}; on another batch: {again}"
        counts[verdict] += 1
        if dist.get_rank() == 0:
            seconds = time.process_time() - start
            print(f"{family:28}{verdict:24}{seconds:5.1f} s  {details[:300]}", flush=True)
    if dist.get_rank() == 0:
        print(f"transformers {transformers.__version__}: {dict(sorted(counts.items()))}")
    dist.destroy_process_group()
    raise SystemExit(bool(counts["WRONG"] or counts["FAILS"]))


if __name__ == "__main__":
    main()
