"""Samples of several sources, in the proportions of `--data-weights`.

Which source a sample comes from follows from its number alone, in integer arithmetic. So the blend
needs no index and no state, and is the same on any number of ranks and after a resume.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import torch

from tpnorm.train.data.corpus import Batch, Samples


class Turns:
    """Deals the numbers 0, 1, 2, ... to sources, in proportion to their positive `weights`.

    The sources are halved again and again. Of the first `n` numbers that two halves share, the one
    gets its share of `n`, rounded, and the other the rest. So a source has exactly its share
    wherever all shares are whole, and is otherwise off by at most a half for each halving.
    Changing this changes the samples that a resumed run reads.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        # Halves of similar weight share their rounding errors evenly.
        self._order = sorted(range(len(weights)), key=weights.__getitem__)
        scale = math.lcm(*(weight.denominator for weight in weights))
        self._sums = [0, *accumulate(int(weights[source] * scale) for source in self._order)]

    def _to_first_half(self, count: int, low: int, high: int) -> int:
        """Return how many of the `count` numbers of sources `low` to `high` the first half gets."""
        first, both = (self._sums[end] - self._sums[low] for end in ((low + high) // 2, high))
        return (2 * count * first + both) // (2 * both)

    def place(self, number: int) -> tuple[int, int]:
        """Return the source that gets `number`, and how many that source has had before."""
        low, high = 0, len(self._order)
        while high - low > 1:
            before = self._to_first_half(number, low, high)
            if self._to_first_half(number + 1, low, high) > before:
                number, high = before, (low + high) // 2
            else:
                number, low = number - before, (low + high) // 2
        return self._order[low], number

    def count(self, source: int, total: int) -> int:
        """Return how many of the first `total` numbers `source` gets."""
        low, high, position = 0, len(self._order), self._order.index(source)
        while high - low > 1:
            first, middle = self._to_first_half(total, low, high), (low + high) // 2
            if position < middle:
                total, high = first, middle
            else:
                total, low = total - first, middle
        return total


class Blend(Samples):
    """Each source goes through epochs of its own, and holds out its own share.

    Args:
        sources: the samples of each path of `--data`, by its name.
        weights: their shares of the samples, which add up to 1.
    """

    def __init__(self, sources: dict[str, Samples], weights: Sequence[Fraction]) -> None:
        self.names, self.sources, self.weights = list(sources), list(sources.values()), weights
        self.seq_len = self.sources[0].seq_len
        self.train_samples = sum(source.train_samples for source in self.sources)
        self.eval_samples = sum(source.eval_samples for source in self.sources)
        self.is_packed = any(source.is_packed for source in self.sources)
        self.partly_hashed = [file for source in self.sources for file in source.partly_hashed]
        identity = [[source.fingerprint for source in self.sources], [*map(str, weights)]]
        self.fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        self._turns = Turns(weights)
        evaluated = [index for index, source in enumerate(self.sources) if source.eval_samples]
        self._evaluated = [self.sources[index] for index in evaluated]
        self._eval_turns = Turns([weights[index] for index in evaluated])

    def describe(self) -> str | None:
        said = ((name, own.describe()) for name, own in zip(self.names, self.sources, strict=True))
        lines = "".join(f"\n  {name}: {text}" for name, text in said if text)
        return f"a blend of {len(self.sources)} sources{lines}"

    def describe_epochs(self, samples: int) -> str:
        """Return a line for each source, with what a run of `samples` samples takes of it."""
        lines = []
        for index, (name, source) in enumerate(zip(self.names, self.sources, strict=True)):
            taken = self._turns.count(index, samples)
            lines.append(
                f"  {name}: {100 * float(self.weights[index]):.4g}%, {taken:,} samples, "
                f"{taken / source.train_samples:,.4g} epochs of its {source.train_samples:,}"
            )
        return "\n".join([f"--data-weights, over the run's {samples:,} samples:", *lines])

    def train_batch(self, start: int, count: int) -> Batch:
        places = map(self._turns.place, range(start, start + count))
        return self._joined([self.sources[source].train_batch(own, 1) for source, own in places])

    def eval_batch(self, start: int, count: int) -> Batch:
        """Return held-out samples in the same proportions, for which a small source repeats."""
        if self.held_out is not None:
            return super().eval_batch(start, count)
        rows = []
        for number in range(start, start + count):
            index, own = self._eval_turns.place(number)
            source = self._evaluated[index]
            is_padding = number >= self.eval_samples
            own = source.eval_samples if is_padding else own % source.eval_samples
            rows.append(source.eval_batch(own, 1))
        return self._joined(rows)

    def _joined(self, rows: list[Batch]) -> Batch:
        """Stack the rows. If any source is packed, every batch has positions, on every rank."""
        if self.is_packed:
            rows = [(*row, torch.arange(row[0].shape[1])[None])[:3] for row in rows]
        return tuple(map(torch.cat, zip(*rows, strict=True)))
