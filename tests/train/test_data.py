"""Reading, caching and sampling, with the byte tokenizer."""

import errno
import fcntl
import json
import multiprocessing
import os
import re
import signal
import stat
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from filelock import FileLock

from tests.llama.peers import full_disk
from tests.ranks import new_process
from tests.train.jobs import refusal
from tpnorm.train import main
from tpnorm.train.data import cache, reader, stream
from tpnorm.train.data.cache import Cache
from tpnorm.train.data.corpus import Corpus, shuffled
from tpnorm.train.data.data_sets import Choice
from tpnorm.train.data.files import find_files
from tpnorm.train.data.tokenizer import load_tokenizer

TEXT = "  Héllo, 世界 🙂\n\n  two\u2028lines\nend\n"
RECORDS = "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in (TEXT, "b"))
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 12\n"
CARD = "---\ntags:\n- sums\nlicense: mit\n---\n# Sums\n"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def found(*paths, field="text", **choice):
    return find_files(paths, Choice(**choice), field)


def corpus(*paths, field="text", cache_dir=None, timeout=600, **options):
    options = {"seq_len": 8, "seed": 0, "cache": Cache(cache_dir, timeout), **options}
    return Corpus(found(*paths, field=field)[0], load_tokenizer(None), field=field, **options)


def text_of(*paths, **options):
    labels = corpus(*paths, seq_len=4096, eval_fraction=0, **options).train_batch(0, 1)[1]
    return bytes(labels[labels >= 0].tolist()).decode()


SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no final newline": lambda text: text[:-1].encode(),
    "blank lines around": lambda text: f"\n \n{text}\n\t\n  ".encode(),
    "joined with boms": lambda text: text.replace("\n", "\n\ufeff").encode(),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("piece", [1, 1 << 16])
def test_files_as_people_save_them(write, monkeypatch, form, piece):
    monkeypatch.setattr(reader, "PIECE", piece)
    write("my data/A B.TXT", SAVED[form](TEXT))
    file = write("my data/C.JSONL", SAVED[form](RECORDS.replace("\n", "\n \n")))
    assert text_of(file.parent) == f"{TEXT}\0{TEXT}\0b\0"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n\nok\r\ncaf\xe9\n", ", line 4: bytes that are not UTF-8"),
        ("a.txt", b"ok\n" * 30000 + b"\xe4\xb8", ", line 30001: bytes that are not UTF-8"),
        ("a.txt", "a\nb".encode("utf-16")[:-1], ", line 2: bytes that are not UTF-16"),
        ("a.txt", b"a\0and more text", " is binary"),
        ("a.txt", b"ok\na\0", ", line 2: a NUL"),
        ("a.xlsx", b"PK\x03\x04" + bytes(26) + b"[Content_Types].xml", " is a workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0", " is a workbook"),
        ("a.zip", b"PK\x03\x04", " is an archive"),
        ("a.txt", LFS_POINTER, " is a Git LFS pointer"),
        ("a.jsonl", "\ufeff" + LFS_POINTER, " is a Git LFS pointer"),
        ("a.txt", "/annex/objects/SHA256E-s9--ab.txt\n", " is a git-annex pointer"),
        ("a.parquet", LFS_POINTER, " is a Git LFS pointer"),
        ("a.txt", '{"body": "a"}\n{"body": "b"}', ", line 1: no field 'text'"),
        ("a.jsonl.01", 'cut"}\n{"text": "b"}', ", line 1: not JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', ", line 3: not JSON"),
        ("a.jsonl", '"a"', ", line 1: not a JSON object"),
        ("a.jsonl", '{"body": "a"}', ", line 1: no field 'text' (it has 'body'). Set --data-field"),
        ("a.jsonl", '{"text": null}', ", line 1: the field 'text' is null"),
        (
            "a.jsonl",
            '{"text": "a", "text": "b"}',
            ", line 1: the field 'text' appears more than once",
        ),
        ("a.jsonl", r'{"text": "\ud83d"}', r", line 1: '\ud83d' is half"),
        ("a.jsonl", '{"text":' + "[" * 10**6, ", line 1: nested too deeply"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_broken_files_are_refused_before_tokenising(write, monkeypatch, name, content, message):
    monkeypatch.setattr(stream, "BATCH_DOCUMENTS", 1)
    monkeypatch.delattr(stream, "_short_documents")
    file = write(name, content)
    with pytest.raises(ValueError, match=re.escape(f"{file}{message}")):
        corpus(write("good.txt", TEXT), file)


@pytest.mark.parametrize("name", ["train.bin", "tokens", "tokens.txt"])
@pytest.mark.parametrize("dtype", ["<u2", "<u4", ">u2", "<i8"])
@pytest.mark.parametrize("first", [1, 72, 464, 15496])
def test_a_file_of_tokens_is_not_text(write, name, dtype, first):
    file = write(name, np.array([first, 3290, 11, 318, 262, 13, 50256] * 9, dtype).tobytes())
    with pytest.raises(ValueError, match="name their type with --data-dtype"):
        corpus(file)


def test_nothing_to_read(write, tmp_path):
    with pytest.raises(ValueError, match="is empty"):
        corpus(write("a.txt", ""), write("b.txt", "\ufeff \n"), write("c.jsonl", '{"text": ""}'))
    with pytest.raises(ValueError, match="does not exist"):
        corpus(tmp_path / "missing")
    with pytest.raises(ValueError, match="holds no text files"):
        corpus(write("images/a.png", b"\x89PNG").parent)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        corpus(tmp_path / "pipe")


def test_a_folder_gives_its_text_files_once_and_no_outputs(write, tmp_path, caplog):
    others = ".hidden.txt .git/a.txt train.log out/metrics.jsonl hf/tokenizer_config.json hf/m.txt"
    for name in ["z.md", "b/c.txt", "a.txt", *others.split()]:
        write(name, name)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    for _ in range(2):  # the cache is in that folder too
        assert text_of(tmp_path / "a.txt", tmp_path) == "a.txt\n\0b/c.txt\n\0z.md\n\0"
    main(["--data", str(tmp_path), "--preview"])
    assert "left out" in caplog.text and tmp_path / "train.log" in found(tmp_path)[1]
    assert text_of(tmp_path / "train.log") == "train.log\n\0"


@pytest.mark.parametrize(
    "names",
    [
        "README.md data/train.parquet",
        "README.md LICENSE.txt train.jsonl.gz",
        "README.md prepare.py NOTES.md train.csv",
        "README.md load.py reviews.csv",
        "README.md NOTES.md train/part.csv",
        "readme.txt train.jsonl.00",
        "data/train.arrow",
    ],
)
def test_a_data_set_is_not_replaced_by_its_description(write, tmp_path, names):
    pytest.importorskip("datasets")
    for name in names.split():
        write(f"set/{name}", CARD)
    assert found(tmp_path / "set")[0] == [tmp_path / "set" / names.split()[-1]]


def test_a_card_is_left_out_of_its_data_set_only(write):
    card = write("sets/one/README.md", CARD)
    write("sets/one/data/a.jsonl", '{"text": "a"}')
    assert text_of(card.parent) == "a\0"
    assert text_of(card.parents[1]) == "a\0" and card in found(card.parents[1])[1]
    assert text_of(card, card.parent) == f"{CARD}\0a\0"
    assert text_of(write("cards/README.md", CARD).parent) == f"{CARD}\0"
    write("code/package.json", "{}")
    write("code/a.js", "a")
    assert text_of(write("code/README.md", "# Code").parent) == "# Code\n\0a\n\0"


@pytest.mark.parametrize("name", ["train.jsonl.00", "train.txt", "xaa"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_under_another_name_are_not_prose(write, name, encoding):
    file = write(name, f"\n{RECORDS}".replace('"text"', '"body"').encode(encoding))
    assert text_of(file, field="body") == f"{TEXT}\0b\0"


def test_prose_that_opens_with_a_brace_is_prose(write):
    for name, text in {"a.txt": '{"a": 1}\nis JSON\n', "b.txt": "{x}\n", "c.js": "{}\n"}.items():
        assert text_of(write(name, text)) == f"{text}\0"


def test_a_field_that_no_file_uses_is_refused(write):
    prose, records = write("a.txt", "a"), write("b.jsonl", '{"body": "b"}')
    with pytest.raises(ValueError, match="--data-field is body, but no file"):
        corpus(prose, field="body")
    assert text_of(prose, records, field="body") == "a\n\0b\0"


def test_the_default_is_the_standard_library():
    files, _ = find_files(None, Choice(), "text")
    assert Corpus(files, load_tokenizer(None), seq_len=128, seed=0).eval_samples > 100


def test_the_cache_is_built_once(write, monkeypatch):
    file, builds, write_cache = write("a.txt", TEXT), [], cache._write

    def write_slowly(*arguments):
        builds.append(1)
        time.sleep(0.1)
        write_cache(*arguments)

    monkeypatch.setattr(cache, "_write", write_slowly)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(text_of, [file] * 4)) == {TEXT + "\0"}
    assert len(builds) == 1


def test_changes_are_noticed(write):
    file = write("a.jsonl", '{"text": "a", "other": "b"}')
    assert (text_of(file), text_of(file, field="other")) == ("a\0", "b\0")
    old, before = corpus(file), file.stat()
    time.sleep(0.02)
    write("a.jsonl", '{"text": "c", "other": "b"}')
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert text_of(file) == "c\0"
    assert old.train_batch(0, 1)[0][0, 0] == ord("a")  # a running job keeps its tokens
    assert corpus(file).fingerprint != old.fingerprint
    assert corpus(write("b.json", '{"text":"a"}'), seed=1).fingerprint == old.fingerprint


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_a_truncated_cache_and_a_killed_build_are_harmless(write, tmp_path, kept):
    file = write("a.txt", TEXT)
    corpus(file, cache_dir=tmp_path / "own")
    (tokens,) = tmp_path.glob("own/*.tokens")
    tokens.write_bytes(tokens.read_bytes()[:kept])
    tokens.with_suffix(".partial").write_bytes(b"x" * 1000)
    assert text_of(file, cache_dir=tmp_path / "own") == TEXT + "\0"
    assert not list(tmp_path.glob("own/*.partial"))


def test_no_changed_byte_of_a_cache_goes_unnoticed(write, tmp_path, caplog):
    file = write("a.txt", "abc")
    fingerprint = corpus(file, cache_dir=tmp_path / "own").fingerprint
    (tokens,) = tmp_path.glob("own/*.tokens")
    whole = tokens.read_bytes()
    for index in range(len(whole)):
        tokens.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        assert corpus(file, cache_dir=tmp_path / "own").fingerprint == fingerprint
        assert tokens.read_bytes() == whole
    assert f"{tokens} is damaged" in caplog.text


def test_the_cache_is_private(write, tmp_path):
    file, default = write("a.txt", TEXT), write("cache/tpnorm/earlier.tokens", "").parent
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)
    for folder, mode in {None: 0o700, tmp_path / "new": 0o700, tmp_path / "shared": 0o777}.items():
        corpus(file, cache_dir=folder)
        (tokens,) = (folder or default).glob("?" * 32 + ".tokens")
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (tokens.parent, tokens)]
        assert modes == [mode, 0o600]


def test_the_cache_is_whole_on_a_file_system_without_locks(write, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", fail)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(text_of, [write("a.txt", TEXT)] * 4)) == {TEXT + "\0"}


@pytest.mark.slow
def test_text_and_named_files_need_no_data_extra(write):
    paths = [write("set/b.txt", TEXT), write("set/a.jsonl", RECORDS).parent]
    paths += [write("a.csv", "text\na"), write("a.json", '[{"text": "a"}]')]
    program = (
        "import sys; sys.modules.update(datasets=None, pyarrow=None)\n"
        "from tpnorm.train import main; main(['--preview', '--data', *sys.argv[1:]])"
    )
    subprocess.run([sys.executable, "-c", program, *paths], check=True)


def test_a_full_disk_names_the_cache(write, tmp_path):
    file = write("a.txt", "a" * 50000)
    with pytest.raises(OSError, match=r"own/\w+\.tokens"), full_disk(20000):
        corpus(file, cache_dir=tmp_path / "own")
    assert not list(tmp_path.glob("own/*.partial"))


def _build_until_told(file, folder, pipe):
    cache._write = lambda *_: (pipe.send("building"), pipe.recv())
    corpus(file, cache_dir=folder)


@pytest.mark.slow
def test_a_slow_builder_is_waited_for_and_a_stopped_one_is_not(write, tmp_path):
    file = write("a.txt", TEXT)
    ours, theirs = multiprocessing.Pipe()
    builder = new_process(_build_until_told, file, tmp_path, theirs)
    builder.start()
    with ThreadPoolExecutor(1) as pool:
        try:
            assert ours.poll(100)
            waiter = pool.submit(text_of, file, cache_dir=tmp_path, timeout=1)
            time.sleep(3)
            assert not waiter.done()
            os.kill(builder.pid, signal.SIGSTOP)
            assert "token cache" in str(waiter.exception(timeout=5))
            assert "no sign of life for 1 seconds" in str(waiter.exception())
        finally:
            builder.kill()
            builder.join()
    assert text_of(file, cache_dir=tmp_path, timeout=1) == TEXT + "\0"


def test_timeout_reaches_the_wait_for_the_cache(write, tmp_path):
    file = write("a.txt", TEXT)
    corpus(file, cache_dir=tmp_path / "own")
    (tokens,) = tmp_path.glob("own/*.tokens")
    with FileLock(tokens.with_suffix(".lock")):
        message = refusal("--data", file, "--data-cache", tmp_path / "own", "--timeout", 1)
    assert "builds the token cache" in message and "for 1 seconds" in message


def test_memory_is_bounded_on_one_long_line(write):
    file = write("a.txt", b"x" * 16_000_000)
    tracemalloc.start()
    try:
        corpus(file).train_batch(10**12, 4)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_the_shuffle_is_a_permutation_that_stays_the_same():
    for size in (*range(1, 20), 64, 65, 1000):
        assert sorted(shuffled(index, size, "0 0") for index in range(size)) == list(range(size))
    assert [shuffled(index, 10**9, "0 0") for index in range(2)] == [520810090, 996019053]


def test_epochs_and_the_held_out_split(write):
    file = write("a.txt", "".join(f"{n:08}" for n in range(99)) + "eval")
    data, other = (corpus(file, eval_fraction=0.1, seed=seed) for seed in (0, 1))
    size = data.train_samples
    assert (size, data.eval_samples) == (90, 10)
    ids, labels = data.train_batch(0, 2 * size)
    assert ids.dtype == labels.dtype == torch.int64 and torch.equal(ids, labels.clamp(min=0))
    first, second = labels[:size].tolist(), labels[size:].tolist()
    assert first != second and sorted(first) == sorted(second) != first
    assert torch.equal(data.train_batch(size - 3, 7)[1], labels[size - 3 : size + 4])
    assert other.train_batch(0, size)[1].tolist() != first

    held = data.eval_batch(0, 12)[1]
    assert torch.equal(held, other.eval_batch(0, 12)[1]) and (held[10:] == -100).all()
    assert torch.equal(data.eval_batch(3, 2)[1], held[3:5])
    whole = torch.cat([torch.tensor(sorted(first, key=lambda row: (-100 in row, row))), held])
    assert bytes(whole[whole >= 0].tolist()).decode() == text_of(file)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
def test_a_tiny_corpus_trains(write, fraction):
    data = corpus(write("a.txt", "a"), eval_fraction=fraction)
    assert (data.train_batch(0, 3)[1][:, 1] >= 0).all()
    assert data.eval_samples == 0 and (data.eval_batch(0, 2)[1] == -100).all()


@pytest.mark.parametrize("fraction", [-0.1, 1, float("nan")])
def test_a_bad_fraction_is_refused(capsys, fraction):
    with pytest.raises(SystemExit) as refused:
        main(["--preview", f"--eval-fraction={fraction}"])
    assert re.search("--eval-fraction:? must", f"{refused.value}{capsys.readouterr().err}")
