"""Sweep transformers' causal language models on CPU ranks, and count how `parallelize` does.

    torchrun --nproc-per-node 2 -m benchmarks.families [FAMILY ...]

With more processes than `--tp`, each group of ranks takes a share of the families.
"""

import argparse
import collections
import warnings
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tpnorm
from benchmarks.families.tiny import Results, tiny_batch, tiny_model
from tpnorm.hf.parallelize.plan import NOT_RUN

TOLERANCE = 1e-3


def judge(family: str, mesh: Any) -> tuple[str, str]:
    """Return what became of the family, and the details."""
    batch = tiny_batch("cpu") | {"use_cache": False}
    try:
        model = tiny_model(family)
        expected = Results(model, batch)
        if not all(tensor.isfinite().all() for tensor in expected.values()):
            raise ValueError("its results are not finite")
    except Exception as failure:
        return "does not build", repr(failure)
    try:
        tpnorm.parallelize(model, mesh)
    except ValueError as refusal:
        return "refused", str(refusal)
    try:
        error, name = Results(model, batch).largest_error(expected)
    except Exception as failure:
        return "FAILS", repr(failure)
    if not error <= TOLERANCE:
        return "WRONG", f"{name} is off by {error:.1e}"
    whole = {
        n.rpartition(".")[2]: why for n, why in model.whole_sublayers.items() if why != NOT_RUN
    }
    return (
        "right, partly whole" if whole else "right, split throughout",
        f"{error:.0e} {whole or ''}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--tp", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    shares = dist.get_world_size() // options.tp
    mesh = init_device_mesh("cpu", (shares, options.tp), mesh_dim_names=("share", "tp"))
    verdicts = {}
    for family in options.families[mesh.get_local_rank("share") :: shares]:
        verdicts[family], details = judge(family, mesh["tp"])
        if mesh.get_local_rank("tp") == 0:
            print(f"{family:28}{verdicts[family]:26}{details[:300]}", flush=True)
    of_all_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_all_ranks, verdicts)
    counts = collections.Counter(
        verdict for _, verdict in {i for v in of_all_ranks for i in v.items()}
    )
    if dist.get_rank() == 0:
        print(f"transformers {transformers.__version__}: {dict(sorted(counts.items()))}")
    dist.destroy_process_group()
    raise SystemExit(bool(counts["WRONG"] or counts["FAILS"]))


if __name__ == "__main__":
    main()
