"""The samples that the data flags name: those to train on, and those that are held out."""

import logging
import os
from argparse import Namespace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.train.data import data_sets, token_files
from tpnorm.train.data.blend import Blend
from tpnorm.train.data.cache import Cache
from tpnorm.train.data.corpus import Corpus, Samples
from tpnorm.train.data.examples import ExampleStream, PackedExamples
from tpnorm.train.data.files import find_files, find_sources, listed
from tpnorm.train.data.mapped import MappedCorpus
from tpnorm.train.data.records import records_of
from tpnorm.train.data.schemas import holds_examples
from tpnorm.train.data.tokenizer import Tokenizer
from tpnorm.train.source import Source


def _holds_tokens(files: list[Path], args: Namespace) -> bool:
    return any(token_files.is_token_file(file, args.data_dtype) for file in files)


def _map(source: Source, args: Namespace, files: list[Path], eval_fraction: float) -> Samples:
    """Return the samples of token files."""
    if others := token_files.side_arrays(files):
        raise ValueError(
            f"{listed(others)} would be read as tokens, but is named as a mask, labels or an "
            "index are: leave it out, or rename it if it does hold tokens"
        )
    return MappedCorpus(
        [token_files.open_token_file(file, args.data_dtype) for file in files],
        source.config.vocab_size,
        seq_len=args.seq_len,
        seed=args.seed,
        eval_fraction=eval_fraction,
    )


def _check_tokenizer(source: Source, args: Namespace, samples: Samples) -> None:
    """Refuse a tokenizer that cannot have made the token files, if the run has a use for it."""
    parts = [*(samples.sources if isinstance(samples, Blend) else [samples]), samples.held_out]
    mapped = [part for part in parts if isinstance(part, MappedCorpus)]
    has_text = any(part is not None and part not in mapped for part in parts)
    if args.tokenizer == "bytes" or not (has_text or args.export):
        return
    use = "the text would be read with" if has_text else "--export would write"
    for part in mapped:
        if part.highest_id >= (size := source.tokenizer.vocab_size):
            raise ValueError(
                f"{use} a tokenizer of {size:,} tokens, but "
                f"{listed([file.path for file in part.files])} has the id {part.highest_id}: name "
                "the one that made it with --tokenizer, or else 'bytes'"
            )


def _read(source: Source, args: Namespace, files: list[Path], eval_fraction: float) -> Samples:
    if _holds_tokens(files, args):
        return _map(source, args, files, eval_fraction)
    cache = Cache(args.data_cache, args.timeout)
    shape: dict[str, Any] = {"seq_len": args.seq_len, "field": args.data_field}
    common = {"seed": args.seed, "eval_fraction": eval_fraction, "cache": cache}
    samples: Samples
    if holds_examples(files, args.data_field, cache):
        all_tokens = args.train_on_all_tokens
        stream = ExampleStream(files, *source.for_examples(), all_tokens=all_tokens, **shape)
        samples = PackedExamples(stream, **common)
        if samples.tally.chats and args.export is not None:
            source.stop_at_end_of_turn()
    else:
        samples = Corpus(files, source.tokenizer, **shape, **common)
    if samples.dropped and not args.allow_dropping:
        raise ValueError(
            f"not all of the data can be kept.\n{samples.dropped.describe()}\n"
            "Or pass --allow-dropping to train without it."
        )
    return samples


def _has_records(files: list[Path], args: Namespace) -> bool:
    return not _holds_tokens(files, args) and any(records_of(f, args.data_field) for f in files)


def _blend(
    source: Source, args: Namespace, parts: dict[Path, list[Path]], eval_fraction: float
) -> Samples:
    """Return the samples of each path's files in `parts`, blended by `--data-weights`."""
    # --data-field is for the sources that have records, and is refused only if there are none.
    with_records = [path for path in parts if _has_records(parts[path], args)]
    for_prose = Namespace(**vars(args) | {"data_field": "text"}) if with_records else args
    sources = {}
    for index, (path, files) in enumerate(parts.items()):
        flags = args if path in with_records else for_prose
        try:
            sources[str(path)] = samples = _read(source, flags, files, eval_fraction)
        except ValueError as error:
            raise ValueError(f"in --data {path}: {error}") from error
        samples.seed += index  # or sources of one length would be shuffled alike
    return Blend(sources, args.data_weights) if len(sources) > 1 else samples


def _revisions(args: Namespace) -> dict[str, str]:
    """Return the revision of each data set on the hub. --data-revision is for those of --data."""
    training = [str(path) for path in args.data or () if data_sets.is_hub_name(path)]
    held_out = [str(path) for path in args.eval_data or () if data_sets.is_hub_name(path)]
    if args.data_revision and not training + held_out:
        raise ValueError("--data-revision is for a data set on the hub, and --data names none")
    named = dict.fromkeys(training or held_out, args.data_revision or "main")
    return dict.fromkeys(held_out, "main") | named


def hub_commits(args: Namespace, saved: dict[str, str]) -> dict[str, str]:
    """Return the commit of each `name@revision`, which a resumed run takes from its `saved`."""
    return {
        f"{name}@{revision}": saved.get(f"{name}@{revision}")
        or data_sets.snapshot(name, revision, args.timeout)[0].name
        for name, revision in _revisions(args).items()
    }


def read_samples(source: Source, args: Namespace, commits: dict[str, str] | None = None) -> Samples:
    """Find, tokenise and split the data. `commits` is what `hub_commits` gave the first rank."""
    if args.eval_fraction == 1:
        raise ValueError("--eval-fraction must be below 1, or nothing is left to train on")
    commits = {
        key.partition("@")[0]: commit for key, commit in hub_commits(args, commits or {}).items()
    }
    cache = Cache(args.data_cache, args.timeout)
    choice = data_sets.Choice(args.data_config, args.data_split, commits, cache)
    if args.data_weights is None:
        training, skipped = find_files(args.data, choice, args.data_field)
        read_training = partial(_read, source, args, training)
    else:
        parts, skipped = find_sources(args.data, choice, args.data_field, may_overlap=False)
        if len(parts) != len(args.data_weights):
            raise ValueError(
                f"--data-weights needs one weight for each of the {len(parts)} paths of --data "
                f"({listed(list(parts))}), and has {len(args.data_weights)}"
            )
        training = [file for files in parts.values() for file in files]
        read_training = partial(_blend, source, args, parts)
    choice = choice._replace(split=args.eval_split, is_held_out=True)
    held_out, more = find_files(args.eval_data or [], choice, args.data_field)
    read = {*training, *held_out}
    if args.data_dtype and not _holds_tokens([*training, *held_out], args):
        raise ValueError(
            f"--data-dtype is for token files, but --data gives text ({listed(training)}): name "
            "the token files themselves"
        )
    unread = [path for path in dict.fromkeys(skipped + more) if path not in read]
    if unread and os.environ.get("RANK", "0") == "0":
        said = "--data: left out %s. To read such a path, name it."
        logging.getLogger(__name__).warning(said, listed(unread))
    if args.eval_data is None:
        samples = read_training(args.eval_fraction)
    else:
        _check_held_out(args, training, held_out)
        samples = read_training(0)
        try:
            samples.hold_out(_read(source, args, held_out, eval_fraction=0))
        except ValueError as error:  # whose advice speaks of --data
            raise ValueError(f"in --eval-data: {error}") from error
    _check_tokenizer(source, args, samples)
    return samples


def _check_held_out(args: Namespace, training: list[Path], held_out: list[Path]) -> None:
    evaluated = {file.resolve() for file in held_out}
    # Only a file that both flags name outright is meant to be in both.
    meant = _named(args.data or []) & _named(args.eval_data)
    if shared := [f for f in training if (p := f.resolve()) in evaluated and p not in meant]:
        raise ValueError(
            f"--eval-data is not held out, since --data reads {listed(shared)} too. Name the "
            "files of each, or their splits with --data-split and --eval-split"
        )


def _named(paths: list[Path]) -> set[Path]:
    return {(token_files.megatron_bin(path) or path).resolve() for path in paths}


def _marked(tokenizer: Tokenizer, ids: list[int], counted: np.ndarray) -> str:
    """Bracket what counts. `ids` are decoded whole, as a part may lose its leading space."""
    if max(ids) >= tokenizer.vocab_size:
        return f"{ids}\nThe tokenizer lacks some of these ids: name theirs with --tokenizer."
    changes = np.flatnonzero(np.diff(counted)) + 1
    text = tokenizer.decode(ids)
    cuts = [0, *(len(tokenizer.decode(ids[:change])) for change in changes), len(text)]
    runs = (text[start:stop] for start, stop in pairwise(cuts))
    return "".join(f"⟦{run}⟧" if index % 2 else run for index, run in enumerate(runs))


def preview(source: Source, samples: Samples, count: int) -> str:
    """Return the first samples of the run, as the model sees them."""
    lines = ["Tokens that count in the loss are between ⟦ and ⟧."]
    batch = samples.train_batch(0, min(count, samples.train_samples))
    ids, labels, *positions = (tensor.numpy() for tensor in batch)
    for row in range(len(ids)):
        starts = np.flatnonzero(positions[0][row] == 0)[1:].tolist() if positions else []
        counted = labels[row] != IGNORE_INDEX
        counted[0] = False
        for own, counts in zip(np.split(ids[row], starts), np.split(counted, starts), strict=True):
            if not counts.any():
                continue  # padding
            length = len(own) if positions else np.flatnonzero(counts)[-1] + 1
            lines.append(f"--- sample {row + 1}: {length} tokens, {counts.sum()} counted")
            lines.append(_marked(source.tokenizer, own[:length].tolist(), counts[:length]))
    return "\n".join([*filter(None, [samples.describe()]), *lines])
