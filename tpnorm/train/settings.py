"""What must stay the same when a run resumes, and between its ranks."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from tpnorm.train.data.corpus import Corpus
from tpnorm.train.source import Source
from tpnorm.train.world import RunError, gathered

_FLAGS = (
    "seq_len", "batch_size", "seed", "dropout", "lr", "warmup_steps", "decay_steps", "min_lr",
    "weight_decay", "max_grad_norm", "data_field", "eval_fraction",
)  # fmt: skip
_FINGERPRINTS = {
    "model": "--model has other weights",
    "tokenizer": "--tokenizer, or the model's own, is another",
    "data": "--data gives other samples (without --data, each Python version has its own)",
}


def settings_of(args: Namespace, source: Source, corpus: Corpus) -> dict[str, Any]:
    settings = {
        "flags": {name: getattr(args, name) for name in _FLAGS},
        "config": asdict(source.config),
        "fingerprints": {
            "model": source.fingerprint,
            "tokenizer": source.tokenizer.fingerprint,
            "data": corpus.fingerprint,
        },
    }
    return json.loads(json.dumps(settings))


def conflicts(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """In words. Only what was saved is compared, so that a later release can add settings."""

    def changed(section: str) -> list[tuple[str, Any, Any]]:
        pairs = [(name, now[section].get(name), old) for name, old in saved[section].items()]
        return [(name, new, old) for name, new, old in pairs if new != old]

    def shown(value: Any) -> Any:
        return "unset" if value is None else value

    found = [
        f"--{name.replace('_', '-')} is {shown(new)}, but was {shown(old)}"
        for name, new, old in changed("flags")
    ]
    found += [f"--model has {name}={new}, but had {old}" for name, new, old in changed("config")]
    others = {name for name, _, _ in changed("fingerprints")}
    if "data" not in others:  # the same tokens: an upgrade of transformers can change this one
        others.discard("tokenizer")
    # A fingerprint also changes with the settings before it, which are the better message.
    return found or [message for name, message in _FINGERPRINTS.items() if name in others]


def check_ranks_agree(settings: dict[str, Any], args: Namespace) -> None:
    """Nodes with other files or flags would hang, or train on nonsense without an error."""
    paths = ("model", "tokenizer", "data", "out", "export")
    own = {**vars(args), **{name: bool(getattr(args, name)) for name in paths}}
    del own["data_cache"]  # each node may have its own
    first, *others = gathered({**own, **settings["fingerprints"]})
    for rank, other in enumerate(others, 1):
        for name in first:
            if other[name] != first[name]:
                raise RunError(f"--{name.replace('_', '-')} is not the same on ranks 0 and {rank}")
