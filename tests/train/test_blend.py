"""`--data-weights`, and sources that are named twice."""

import json
import math
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from tests.train.jobs import TEXT, assert_same_run, refusal, train
from tests.train.test_token_files import MEGATRON, samples_of, with_data
from tpnorm.train.data.blend import Turns

pytestmark = pytest.mark.usefixtures("as_a_user")


@pytest.mark.parametrize("sources", [1, 2, 3, 4, 7, 30])
def test_every_source_has_its_share_at_every_sample(sources):
    rng = random.Random(sources)
    for _ in range(10):
        weights = [rng.choice([1, rng.randint(1, 40)]) for _ in range(sources)]
        turns, total, counts = Turns([Fraction(w, 7) for w in weights]), sum(weights), Counter()
        for number in range(total):
            source, before = turns.place(number)
            assert before == counts[source] == turns.count(source, number)
            assert turns.place(number + 10**15 * total) == (
                source,
                before + 10**15 * weights[source],
            )
            counts[source] += 1
            errors = [
                abs(counts[s] - Fraction((number + 1) * w, total)) for s, w in enumerate(weights)
            ]
            assert max(errors) <= math.ceil(math.log2(sources)) / 2
        assert [counts[source] for source in range(sources)] == weights


def test_the_order_that_checkpoints_rely_on():
    turns = Turns([Fraction(5), Fraction(2), Fraction(3)])
    assert [turns.place(number)[0] for number in range(10)] == [0, 2, 1, 0, 2, 0, 0, 1, 2, 0]


@pytest.fixture
def numbered(tmp_path):
    """Sources of 10, 40 and 100 windows. A window's tokens are its number, from 0, 50 and 100."""
    for first, count in ((0, 10), (50, 40), (100, 100)):
        np.save(tmp_path / f"{first}.npy", np.arange(first, first + count).repeat(30))
    return [tmp_path / f"{first}.npy" for first in (0, 50, 100)]


def test_each_source_has_its_own_epochs_and_held_out_part(numbered):
    flags = ["--data", *numbered, "--eval-fraction", 0.1, "--data-weights"]
    blend = samples_of(*flags, 0.6, 0.3, 0.1)
    assert blend.fingerprint == samples_of(*flags, 6, 3, 1).fingerprint
    seen = blend.train_batch(0, 900)[0][:, 0].tolist()
    want = dict.fromkeys(range(9), 60) | dict.fromkeys(range(100, 190), 1)
    assert {n: times for n, times in Counter(seen).items() if n in want} == want
    assert {Counter(seen)[number] for number in range(50, 86)} == {7, 8}
    assert blend.train_batch(123, 5)[0][:, 0].tolist() == seen[123:128]
    said = blend.describe_epochs(900)
    assert "0.npy: 60%, 540 samples, 60 epochs of its 9\n" in said and "7.5 epochs" in said

    held_out = blend.eval_batch(0, 20)[1][:, 0].tolist()
    assert sorted(held_out[:10]) == [9] * 6 + [86, 87, 88, 190]
    assert blend.eval_samples == 15 and held_out[15:] == [-100] * 5
    other = samples_of(*flags, 6, 3, 1, "--eval-data", MEGATRON / "merged")
    assert other.train_samples == 150 and other.eval_batch(0, 1)[0][0, 0] == TEXT.read_bytes()[0]


def test_a_blend_of_all_kinds_resumes_at_another_size(tmp_path, tiny, capsys):
    pytest.importorskip("transformers")
    rows = [{"prompt": f"{n} and {n}?", "completion": f" {2 * n}"} for n in range(30)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = [TEXT, MEGATRON / "merged.bin", MEGATRON / "merged.idx", tmp_path / "sums.jsonl"]
    flags, out = [*with_data(tiny, *data), "--save-every", 9, "--data-weights"], tmp_path / "run"
    want = train(1, tmp_path / "unbroken", *flags, 1, 2, 3, "--steps", 6)
    assert "sums.jsonl: 50%, 12 samples, 1 epochs of its 12" in capsys.readouterr().out
    before = train(2, out, *flags, 1, 2, 3, "--steps", 2, "--tp", 1, "--micro-batch-size", 1)
    message = refusal(*flags, 1, 1, 1, "--out", out)
    assert "--data-weights is 1/3 1/3 1/3, but was 1/6 1/3 1/2" in message
    assert_same_run(got := train(1, out, *flags, 0.1, 0.2, 0.3, "--steps", 6), want)
    assert got[:2] == before
    assert len(train(1, out, *flags, 1, 1, 1, "--steps", 7, "--accept-new-tokens")) == 7


def test_a_field_is_for_the_sources_that_have_records(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "~~~"}')
    flags = ["--data-field", "body", "--data-weights", 1, 1, "--data", TEXT]
    assert samples_of(*flags, tmp_path / "a.jsonl").train_batch(1, 1)[0][0, 0] == ord("~")
    with pytest.raises(ValueError, match="--data-field is body, but no file"):
        samples_of(*flags, MEGATRON / "merged")


def test_a_source_that_is_named_twice_is_refused(tmp_path):
    (tmp_path / "link.txt").symlink_to(TEXT)
    shards = MEGATRON / "shards"
    for data in (
        [TEXT, TEXT],
        [TEXT, "--data", tmp_path / "link.txt"],
        [TEXT, TEXT, "--data-weights", 1, 2],
        [shards, shards / "part_1"],
        [shards / "part_1", shards / "part_1.bin"],
        [shards / "part_1", shards, "--data-weights", 1, 2],
        [TEXT, "--eval-data", shards, shards],
    ):
        with pytest.raises(ValueError, match=r"data names \S+ twice"):
            samples_of("--data", *data)


def test_bad_weights_are_refused(numbered, capsys):
    with pytest.raises(ValueError, match="one weight for each of the 3 paths"):
        samples_of("--data", *numbered, "--data-weights", 1, 2)
    with pytest.raises(ValueError, match="Weights go in --data-weights"):
        samples_of("--data", 0.3, numbered[0], 0.7, numbered[1])
    for weight in ("0", "-1", "nan", "inf", "1e999999999", "1/0", "1,2"):
        with pytest.raises(SystemExit):
            samples_of("--data", numbered[0], "--data-weights", weight)
        assert "must be a positive number" in capsys.readouterr().err
