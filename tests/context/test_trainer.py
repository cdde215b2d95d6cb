"""A run's losses do not depend on `--cp`, which may change when it resumes."""

import pytest

from tests.builders import save_llama
from tests.train.jobs import assert_same_run, refusal, tiny_flags, train


@pytest.mark.slow
def test_a_run_resumes_at_another_cp(tmp_path, without_interpreter):
    flags = [*tiny_flags(save_llama(tmp_path / "model")), "--save-every", 2]
    want = train(1, tmp_path / "one", *flags, "--steps", 6)
    out = tmp_path / "split"
    train(2, out, *flags, "--steps", 2, "--cp", 2)
    # Two replicas, whose micro-batches run on a working copy.
    train(4, out, *flags, "--steps", 4, "--cp", 2, "--tp", 1, "--micro-batch-size", 1)
    assert_same_run(train(1, out, *flags, "--steps", 6), want)


def test_a_cp_that_does_not_divide_the_ranks_is_refused(capsys):
    refusal("--cp", 2)
    assert "--tp 1 times --cp 2 does not divide the 1 ranks" in capsys.readouterr().err
