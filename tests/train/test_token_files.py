"""Files of token ids. Those in fixture/megatron were written by Megatron-Core's own builder."""

import gzip
import json
import os
import re
import resource
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
import torch

from tests.train.fixture.megatron.write import documents
from tests.train.jobs import FIXTURE, Job, assert_same_run, checkpoints, metrics, refusal, train
from tpnorm.train import main
from tpnorm.train.data import mapped
from tpnorm.train.flags import parse_arguments
from tpnorm.train.samples import read_samples
from tpnorm.train.source import Source

pytestmark = pytest.mark.usefixtures("as_a_user")
MEGATRON = FIXTURE / "megatron"
IDS = np.concatenate(documents())


def samples_of(*flags):
    args = parse_arguments([str(flag) for flag in ("--device", "cpu", "--seq-len", 30, *flags)])
    return read_samples(Source(args), args)


def ids_of(*data):
    """All tokens of `--data`, in order."""
    samples = samples_of("--eval-fraction", 0, "--seq-len", 4096, "--data", *data)
    labels = samples.train_batch(0, 1)[1]
    return labels[labels >= 0].tolist()


def with_data(flags, *data):
    place = flags.index("--data")
    return [*flags[:place], *flags[place + 2 :], "--data", *data]


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + ids.astype(dtype).data


@pytest.fixture
def prefix(tmp_path):
    """A copy of a Megatron pair, under a name that has a dot."""
    (tmp_path / "data").mkdir()
    for suffix in (".bin", ".idx"):
        shutil.copy(MEGATRON / f"uint16_text_document{suffix}", tmp_path / f"data/web.v2{suffix}")
    return tmp_path / "data/web.v2"


@pytest.mark.parametrize(
    "name",
    [
        *(f"{dtype}_text_document" for dtype in ("uint8", "uint16", "int32", "int64")),
        *("merged", "sentences", "multimodal", "shards"),
    ],
)
def test_what_megatron_wrote(name):
    assert ids_of(MEGATRON / name) == IDS.tolist()


@pytest.mark.parametrize("has_megatron_run", [False, True])
def test_every_name_for_a_megatron_file(prefix, tmp_path, has_megatron_run):
    if has_megatron_run:
        (prefix / "cache/GPTDataset_indices").mkdir(parents=True)
        np.save(prefix / "cache/GPTDataset_indices/a-GPTDataset-train-shuffle_index.npy", IDS)
    globbed = sorted(prefix.parent.iterdir())
    for data in ([prefix], [f"{prefix}.bin"], [f"{prefix}.idx"], globbed, [prefix.parent]):
        assert ids_of(*data, "--data-cache", tmp_path / "cache") == IDS.tolist()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "<i4", "<u4", "<i8", "<u8"])
@pytest.mark.parametrize("shape", [(820,), (41, 20), (1, 820), (820, 1)])
@pytest.mark.parametrize("order", "CF")
def test_numpy_arrays(tmp_path, dtype, shape, order):
    np.save(tmp_path / "a.npy", IDS[:820].reshape(shape).astype(dtype, order=order))
    assert ids_of(tmp_path / "a.npy") == IDS[:820].tolist()


def test_files_without_an_index(tmp_path):
    (tmp_path / "gpt2.bin").write_bytes(llmc(IDS))
    (tmp_path / "llama3.bin").write_bytes(llmc(IDS, 20240801, 7, "<u4"))
    assert ids_of(tmp_path / "gpt2.bin", tmp_path / "llama3.bin") == 2 * IDS.tolist()
    for name in ("train.bin", "part-0.npy", "00.ds"):
        IDS.astype("<u4").tofile(file := tmp_path / name)
        assert ids_of(file, "--data-dtype", "uint32") == IDS.tolist()
        for flags in ([], ["--data-dtype", "uint16"], ["--data-dtype", "int64"]):
            with pytest.raises(ValueError, match=f"{name}.* --data-dtype"):
                ids_of(file, *flags)


def test_the_samples_are_those_of_the_same_text(tmp_path):
    records = [json.dumps({"text": bytes(ids[:-1]).decode()}) for ids in documents()]
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    flags = ["--eval-fraction", 0.2, "--seed", 3, "--data"]
    got, want = (samples_of(*flags, data) for data in (MEGATRON / "shards", tmp_path / "a.jsonl"))
    assert got.fingerprint == want.fingerprint
    assert got.train_batch(0, 60)[1].equal(want.train_batch(0, 60)[1])
    assert got.eval_batch(0, 9)[1].equal(want.eval_batch(0, 9)[1])


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("train.npy", "val.npy"),
        ("web_train_01.npy", "web_val_00.npy"),
        ("train/0.npy", "test/0.npy"),
        ("dev_tools.npy", "validation_00.npy"),
    ],
)
def test_a_folder_keeps_its_splits_apart(tmp_path, training, held_out):
    for name, ids in ((training, IDS), (held_out, IDS[:30])):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, ids)
    (tmp_path / "prepare.py").write_text("import numpy\n")
    (tmp_path / "tokenizer.json").write_text("{}" + " " * 10**5)
    assert ids_of(tmp_path) == IDS.tolist()
    samples = samples_of("--data", tmp_path, "--eval-data", tmp_path)
    assert samples.eval_samples == 1 and samples.eval_batch(0, 1)[0].tolist() == [[*IDS[:30]]]
    split = re.search("val(idation)?|test", held_out)[0]
    assert ids_of(tmp_path, "--data-split", split) == IDS[:30].tolist()


def test_a_folder_of_text_stays_one(prefix):
    (prefix.parent / "a.txt").write_text("a" * 800)
    np.save(prefix.parent / "embeddings.npy", np.zeros(10**5, np.float32))
    torch.save(torch.zeros(10**5), prefix.parent / "pytorch_model.bin")
    assert ids_of(prefix.parent) == [*b"a" * 800, 10, 0]
    os.remove(f"{prefix}.idx")
    assert ids_of(prefix.parent) == [*b"a" * 800, 10, 0]


def test_arrays_that_describe_the_tokens_are_not_taken_for_more(tmp_path, caplog):
    np.save(tmp_path / "input_ids.npy", IDS)
    for name in ("attention_mask", "labels_mask_part_0000", "doc_lengths", "position_ids"):
        np.save(tmp_path / f"{name}.npy", np.ones_like(IDS))
    assert ids_of(tmp_path) == IDS.tolist()
    assert "left out" in caplog.text and "attention_mask.npy" in caplog.text
    with pytest.raises(ValueError, match=r"attention_mask.npy.* would be read as tokens"):
        ids_of(*sorted(tmp_path.iterdir()))
    assert set(ids_of(tmp_path / "attention_mask.npy")) == {1}


def test_a_dtype_is_for_the_files_that_are_no_text(tmp_path):
    IDS.astype("<u2").tofile(tmp_path / "00.ds")
    np.arange(9).tofile(tmp_path / "00.ds.index")
    dtype = ["--data-dtype", "uint16"]
    assert ids_of(tmp_path, *dtype) == IDS.tolist()
    (tmp_path / "notes").write_text("é" * 1000)
    blend = samples_of("--data", tmp_path, tmp_path / "notes", "--data-weights", 1, 1, *dtype)
    assert blend.train_batch(1, 1)[0][0, :2].tolist() == [*"é".encode()]
    (tmp_path / "input.txt").write_text("a" * 1000)  # as nanoGPT leaves it
    with pytest.raises(ValueError, match=r"--data gives text \(\S+input.txt"):
        ids_of(tmp_path, *dtype)


def test_more_shards_than_file_descriptors(tmp_path):
    for index, ids in enumerate(np.array_split(IDS, 300)):
        np.save(tmp_path / f"{index:03}.npy", ids)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        assert ids_of(tmp_path) == IDS.tolist()
        blend = samples_of("--data", *sorted(tmp_path.iterdir()), "--data-weights", *[1] * 300)
        labels = blend.train_batch(0, 300)[1]
        assert sorted(labels[labels >= 0].tolist()) == sorted(IDS)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("name", ["web.v2.bin", "web.v2.idx", "a.npy", "llmc.bin"])
def test_a_file_of_any_other_size_is_refused_by_name(prefix, name):
    np.save(prefix.parent / "a.npy", IDS)
    (prefix.parent / "llmc.bin").write_bytes(llmc(IDS))
    whole = (file := prefix.parent / name).read_bytes()
    for content in (*(whole[:size] for size in (0, 7, 40, 130, -2, -1)), whole + b"\0\0"):
        file.write_bytes(content)
        if content or name != "llmc.bin":
            with pytest.raises(ValueError, match=f"{re.escape(str(file))} is (truncated|too long)"):
                ids_of(file)


def test_a_missing_part_is_refused_by_name(tmp_path):
    for name in ("part_1.bin", "part_1.idx"):
        folder = shutil.copytree(MEGATRON / "shards", tmp_path / name)
        (folder / name).unlink()
        with pytest.raises(ValueError, match=f"{name} (does not exist|beside it)"):
            ids_of(folder)
    (tmp_path / "set").mkdir()
    np.save(tmp_path / "set/part-00000-of-00002.npy", IDS)
    with pytest.raises(ValueError, match="has 1 of the 2 files"):
        ids_of(tmp_path / "set")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([1, 256, 3]), "has the id 256 at token 1, which is outside"),
        (np.array([[1, 2], [3, -100]]), "has the id -100 at token 3"),
        (np.array([1, 2**63 + 1], np.uint64), f"has the id {2**63 + 1} at token 1"),
        (IDS.astype(np.float32), "holds values of type float32"),
        (np.array([[1], [2, 3]], object), "holds values of type object"),
        (np.zeros((2, 2, 2), int), r"has the shape \(2, 2, 2\)"),
        (np.zeros(0, int), "holds no tokens"),
    ],
)
def test_other_arrays_are_refused_by_name(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=f"a.npy {message}"):
        ids_of(MEGATRON / "merged", tmp_path / "a.npy")


def test_what_only_stands_for_tokens_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", IDS)
    torch.save(torch.tensor(IDS), tmp_path / "a.pt")
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(IDS.tobytes()))
    (tmp_path / "a.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    for file, message in (
        (tmp_path / "a.npz", "unpack it"),
        (tmp_path / "a.pt", "write them with numpy.save"),
        (tmp_path / "a.bin.gz", "unpack it"),
        (tmp_path / "a.bin", "Git LFS"),
        (MEGATRON / "float32_text_document", "ids are integers"),
        (FIXTURE / "text.txt", "blend them with --data-weights"),
    ):
        with pytest.raises(ValueError, match=f"{file.name}.*{message}"):
            ids_of(MEGATRON / "merged", file, "--data-dtype", "uint16")


def test_a_file_that_shrinks_during_the_run(prefix):
    samples = samples_of("--data", prefix)
    os.truncate(f"{prefix}.bin", 0)
    with pytest.raises(ValueError, match=r"web\.v2\.bin was truncated"):
        samples.train_batch(0, 1)


def test_a_start_on_a_terabyte_reads_almost_nothing(tmp_path, monkeypatch):
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(2**40)
    sequences = 2**29  # of 1024 tokens each. The index has 10 GiB, of which two entries are set
    with (tmp_path / "a.idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, sequences, sequences + 1))
        file.truncate(34 + 20 * sequences + 8)
        os.pwrite(file.fileno(), struct.pack("<i", 1024), 34 + 4 * sequences - 4)
        os.pwrite(file.fileno(), struct.pack("<q", 2**40 - 2048), 34 + 12 * sequences - 8)
    counts, read = [], mapped._Reader._read_file
    monkeypatch.setattr(mapped._Reader, "_read_file", lambda *a: counts.append(a[-1]) or read(*a))
    tracemalloc.start()
    try:
        samples = samples_of("--data", tmp_path / "a", "--seq-len", 4096, "--eval-fraction", 0)
        assert samples.train_batch(10**9, 2)[0].shape == (2, 4096)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
        for file in tmp_path.iterdir():
            file.unlink()
    assert samples.train_samples == 2**27 and sum(counts) < 2**19


def test_a_resume_notices_other_tokens(tmp_path, tiny, prefix):
    flags, out = [*with_data(tiny, prefix), "--save-every", 9], tmp_path / "run"
    want = train(1, tmp_path / "unbroken", *flags, "--steps", 4)
    train(1, out, *flags, "--steps", 2)
    np.memmap(f"{prefix}.bin", "<u2", "r+")[400] += 1
    assert "--data gives other samples" in refusal(*flags, "--out", out)
    assert_same_run(train(1, out, *with_data(flags, MEGATRON / "shards"), "--steps", 4), want)


@pytest.fixture
def large(tmp_path):
    """Two shards, which are too long together to be read at a start."""
    (tmp_path / "large").mkdir()
    shape = (mapped.HASHED_WHOLE,)
    paths = [tmp_path / f"large/{index}.npy" for index in range(2)]
    return [np.lib.format.open_memmap(path, "w+", np.uint16, shape) for path in paths]


def test_the_fingerprint_of_large_files(tmp_path, large):
    fingerprints = [samples_of("--data", tmp_path / "large").fingerprint]
    assert fingerprints[0][:16] == "e3e1f6d390aad167"  # checkpoints hold it
    for shard, place in ((0, -1), (1, 0), (1, slice(10**6, 10**6 + 2**17))):
        large[shard][place] = 7
        fingerprints.append(samples_of("--data", tmp_path / "large").fingerprint)
    assert len(set(fingerprints)) == 4


def test_a_bad_id_that_one_replica_finds_late_loses_no_step(tmp_path, tiny, large, capsys):
    flags, out = [*with_data(tiny, tmp_path / "large"), "--steps", 4], tmp_path / "run"
    want = train(1, tmp_path / "unbroken", *flags)
    samples = samples_of(*flags)
    samples._batch = lambda _, windows: windows
    (window,) = samples.train_batch(11, 1)  # the second replica's, in step 3
    shard, place = divmod(30 * window, mapped.HASHED_WHOLE)
    large[shard][place] = 999
    with Job(2, *flags, "--tp", 1, "--out", out) as job:
        assert job.wait() == [1, 1], job.output()
        assert job.output().count(f"{shard}.npy has the id 999 at token {place:,}") == 2
    assert checkpoints(out) == ["step-00000002"]
    before, large[shard][place] = metrics(out), 0
    os.utime(large[shard].filename)
    assert_same_run(got := train(1, out, *flags), want)
    assert got[:2] == before
    assert f"{shard}.npy was written after the checkpoint" in capsys.readouterr().out


def test_the_byte_tokenizer_is_not_taken_for_that_of_other_ids(tmp_path, capsys):
    np.save(tmp_path / "a.npy", IDS + 1000)
    flags = ["--model", "llama3-1b", "--data", str(tmp_path / "a.npy")]
    text = FIXTURE / "text.txt"
    for use in (
        ["--export", tmp_path / "e"],
        ["--eval-data", text],
        [text, "--data-weights", 1, 1],
    ):
        with pytest.raises(ValueError, match="name the one that made it with --tokenizer"):
            samples_of(*flags, *use)
        samples_of(*flags, *use, "--tokenizer", "bytes")
    main([*flags, "--seq-len", "1000", "--preview"])
    assert f"[{IDS[0] + 1000}, {IDS[1] + 1000}, " in capsys.readouterr().out
