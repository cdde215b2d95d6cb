"""What must stay the same when a run resumes, and between its ranks."""

import hashlib
import json
import math
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from tpnorm.parallel.agreement import Peers
from tpnorm.train import lora_from
from tpnorm.train.data.corpus import Samples
from tpnorm.train.source import Source
from tpnorm.train.world import RunError

_FLAGS = (
    "seq_len",
    "batch_size",
    "seed",
    "dropout",
    "optimizer",
    "lr",
    "warmup_steps",
    "decay_start",
    "decay_steps",
    "decay_shape",
    "min_lr",
    "adam_betas",
    "z_loss",
    "router_aux_loss_coef",
    "weight_decay",
    "max_grad_norm",
    "data_field",
    "eval_fraction",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "train_on_all_tokens",
)
_ABSENT_FLAGS: dict[str, Any] = {
    "lora_rank": None,
    "eval_data": None,
}  # what a manifest without these means
_ABSENT_FLAGS |= dict.fromkeys(("decay_start", "decay_shape", "data_weights", "lora_from"))
_ABSENT_FLAGS |= {"optimizer": "adamw", "adam_betas": [0.9, 0.95], "z_loss": 0.0}
_DECAY_FLAGS = ("decay_start", "decay_steps", "decay_shape", "min_lr")


def settings_of(args: Namespace, source: Source, corpus: Samples, ranks: Peers) -> dict[str, Any]:
    """Return what decides the run's losses, as a checkpoint stores it. The ranks must agree."""
    hashes = sorted({item for own in ranks.gather(source.frozen_hashes) for item in own.items()})
    adapter = lora_from.fingerprint(args.lora_from)
    settings: dict[str, Any] = {
        # With --eval-data, no share of --data is held out, so there are other samples to train on.
        "flags": {name: getattr(args, name) for name in _FLAGS}
        | {"eval_data": args.eval_data and "given"}
        | {"data_weights": args.data_weights and " ".join(map(str, args.data_weights))}
        | {"lora_from": adapter},
        "config": asdict(source.config),
        "fingerprints": {
            "model": source.fingerprint,
            "frozen_weights": hashlib.sha256(json.dumps(hashes).encode()).hexdigest(),
            "tokenizer": source.tokenizer.fingerprint,
            "data": corpus.fingerprint,
        },
    }
    held_out = corpus.held_out and corpus.held_out.fingerprint
    others = {"eval_data": held_out, "lora_from": adapter}
    _check_ranks_agree(args, settings["fingerprints"] | others, ranks)
    return json.loads(json.dumps(settings))


def conflicts(
    saved: dict[str, Any], now: dict[str, Any], step: int, accept_new_tokens: bool
) -> list[str]:
    """Return a sentence for each difference between the settings saved at `step` and this run's.

    Only what was saved is compared, so that a later release can add settings.
    """
    saved = {**saved, "flags": _ABSENT_FLAGS | saved["flags"]}
    flags = _changed(saved, now, "flags")
    fingerprints = _changed(saved, now, "fingerprints")
    # Where the tokens are the same, it does not matter how they were asked for. An upgrade of
    # transformers can describe the same tokenizer in other words.
    tokens_conflict = "data" in fingerprints and not accept_new_tokens
    if not tokens_conflict:
        flags.pop("data_field", None)
        flags.pop("data_weights", None)
    if "lora_from" in flags:  # it has filled these in, with a name for each projection
        flags.pop("lora_targets", None)
    if step <= min(_last_stable_step(saved), _last_stable_step(now)):  # no step so far differs
        flags = {name: change for name, change in flags.items() if name not in _DECAY_FLAGS}

    found = [
        f"--{name.replace('_', '-')} is {_shown(new)}, but was {_shown(old)}"
        for name, (new, old) in flags.items()
    ]
    found += [
        f"--model has {name}={new}, but had {old}"
        for name, (new, old) in _changed(saved, now, "config").items()
    ]
    if found:  # a fingerprint also changes with these settings, which are the better message
        return found
    if "model" in fingerprints or "frozen_weights" in fingerprints:
        found.append("--model has other weights")
    if tokens_conflict and "tokenizer" in fingerprints:
        found.append("--tokenizer, or the model's own, is another")
    if tokens_conflict:
        found.append(
            "--data gives other samples (its config, its split and the chat template count too). "
            "If it is the run's own data, which another version of tpnorm or Python may read "
            "differently, --accept-new-tokens goes on with today's tokens"
        )
    return found


def _last_stable_step(settings: dict[str, Any]) -> float:
    flags = settings["flags"]
    if flags["decay_steps"] is None:
        return math.inf
    return flags["decay_start"] or flags["warmup_steps"]


def _changed(saved: dict[str, Any], now: dict[str, Any], section: str) -> dict[str, Any]:
    """Return the new and the old value of each setting in `section` that differs."""
    values = {name: (now[section].get(name), old) for name, old in saved[section].items()}
    return {name: (new, old) for name, (new, old) in values.items() if new != old}


def _shown(value: Any) -> Any:
    return "unset" if value is None else value


def _check_ranks_agree(args: Namespace, fingerprints: dict[str, Any], ranks: Peers) -> None:
    """Refuse ranks whose files or flags differ. They would hang, or train on nonsense."""
    paths = ("model", "tokenizer", "data", "eval_data", "chat_template", "out", "export")
    own = {**vars(args), **{name: bool(getattr(args, name)) for name in paths}, **fingerprints}
    del own["data_cache"]  # each node may have its own
    first, *others = ranks.gather(own)
    for rank, other in enumerate(others, 1):
        for name in first:
            if other[name] != first[name]:
                raise RunError(f"--{name.replace('_', '-')} is not the same on ranks 0 and {rank}")
