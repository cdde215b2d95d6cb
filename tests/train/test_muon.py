"""`--optimizer muon`."""

import pytest
import torch

from tests.train.jobs import assert_same_run, column, refusal, train
from tpnorm.train import flags

pytestmark = pytest.mark.usefixtures("as_a_user")
# A GPU rounds the momentum to bfloat16, which amplifies the split's rounding of the gradients.
BOUND = 5e-3 if torch.cuda.is_available() else 1e-4


@pytest.mark.slow
def test_a_run_resumes_at_any_size(tmp_path, tiny):
    muon = [*tiny, "--optimizer", "muon", "--micro-batch-size", 1]  # so replicas get a working copy
    want = train(1, tmp_path / "unbroken", *muon, "--steps", 6)
    for steps, ranks, tp in ((2, 1, 1), (4, 4, 2), (6, 1, 1)):
        got = train(ranks, tmp_path, *muon, "--tp", tp, "--steps", steps, "--save-every", 9)
    assert not (tmp_path / "metrics.previous.jsonl").exists()
    assert_same_run(got, want, BOUND)
    assert "--optimizer is adamw, but was muon" in refusal(*tiny, "--steps", 8, "--out", tmp_path)

    with_adamw = column(train(1, tmp_path / "adamw", *tiny, "--steps", 6), "loss")
    assert with_adamw[0] == pytest.approx(want[0]["loss"], abs=1e-4)
    assert with_adamw[-1] != pytest.approx(want[-1]["loss"], abs=0.02)


def test_lora_is_refused(capsys):
    with pytest.raises(SystemExit):
        flags.parse_arguments(["--optimizer", "muon", "--lora-rank", "4"])
    assert "which LoRA freezes" in capsys.readouterr().err
