"""The same records give the same tokens in every format, and data sets give one split."""

import csv
import gzip
import io
import json
import re
import tracemalloc

import pytest

from tests.train.test_data import _own_cache, corpus, text_of, write  # noqa: F401
from tpnorm.train.data import records
from tpnorm.train.data.data_sets import Choice
from tpnorm.train.data.files import find_files
from tpnorm.train.data.stream import Correction

# ruff: noqa: F811
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
TEXTS = [
    '  Héllo, "世界"; 🙂\n\n\ttwo\u2028lines\n',
    "007",
    "NA",
    "b" * 200_000,
    "🙂\\ud83d" * 9000,
]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]


def as_spreadsheet(rows, delimiter=",", **options):
    stream = io.StringIO()
    writer = csv.DictWriter(stream, rows[0], delimiter=delimiter, **options)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()})
    return stream.getvalue()


def as_parquet(rows):
    sink = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


def _as_arrow(rows, new_writer):
    table, sink = pa.Table.from_pylist(rows), io.BytesIO()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return sink.getvalue()


def as_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


FORMATS = {
    "a.parquet": as_parquet,
    "stream.arrow": lambda rows: _as_arrow(rows, pa.ipc.new_stream),
    "file.arrow": lambda rows: _as_arrow(rows, pa.ipc.new_file),
    "a.json": json.dumps,
    "windows.json": lambda rows: json.dumps(rows, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "bom.json": lambda rows: json.dumps(rows, ensure_ascii=False).encode("utf-8-sig"),
    "a.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode()),
    "two-members.jsonl.gz": lambda rows: b"".join(
        gzip.compress(as_json_lines([row]).encode()) for row in rows
    ),
    "a.jsonl.zst": lambda rows: _zstd(as_json_lines(rows)),
    "a.csv": as_spreadsheet,
    "a.csv.gz": lambda rows: gzip.compress(as_spreadsheet(rows).encode()),
    "crlf.CSV": lambda rows: as_spreadsheet(rows, lineterminator="\n").replace("\n", "\r\n"),
    "excel.csv": lambda rows: ("sep=;\r\n" + as_spreadsheet(rows, ";") + ";\r\n").encode(
        "utf-8-sig"
    ),
    "capitals.csv": lambda rows: as_spreadsheet(rows).replace("id,text", "ID, Text"),
    "quoted.csv": lambda rows: as_spreadsheet(rows, quoting=csv.QUOTE_ALL).rstrip(),
    "unicode.tsv": lambda rows: as_spreadsheet(rows, "\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_tokens_of_json_lines(write, name):
    want = corpus(write("want.jsonl", as_json_lines(ROWS))).fingerprint
    assert corpus(write(name, FORMATS[name](ROWS))).fingerprint == want


def test_spaces_after_separators_are_content_unless_the_header_has_them(write):
    assert text_of(write("a.csv", '"id", "text"\n1, a\n2, " b, c"\n')) == "a\0 b, c\0"
    assert text_of(write("b.csv", "id,text\n1, a\n")) == " a\0"


def test_dates_that_python_cannot_hold_do_no_harm(write):
    times = {"ns": pa.scalar(1, pa.timestamp("ns")), "far": pa.scalar(2**60, pa.timestamp("ms"))}
    assert text_of(write("a.parquet", as_parquet([{"text": "a", **times}]))) == "a\0"


def test_compressed_prose(write):
    assert text_of(write("a.txt.gz", gzip.compress(b"a\r\nb")), write("b.zst", _zstd("c"))) == (
        "a\nb\n\0c\n\0"
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", as_parquet(ROWS)[:-20], " is truncated or damaged"),
        ("a.parquet", "text", " is truncated, or no Parquet file"),
        (
            "a.parquet",
            as_parquet([{"text": "a"}, {"text": None}]),
            ", row 2: the field 'text' is null",
        ),
        (
            "a.parquet.gz",
            gzip.compress(as_parquet(ROWS)),
            " is a table, which cannot be read while",
        ),
        ("a.arrow", FORMATS["stream.arrow"](ROWS)[:-999], " is truncated or damaged, after row 3"),
        (
            "a.jsonl.gz",
            gzip.compress(as_json_lines(ROWS).encode())[:-30],
            " is truncated or damaged",
        ),
        ("a.jsonl.zst", _zstd(as_json_lines(ROWS))[:-9], " is truncated or damaged"),
        ("a.json", '[{"text": "a"}, 3]', ", row 2: not a JSON object"),
        ("a.json", '[{"text": "a"}, {"text": "b', ", row 2: not JSON"),
        ("a.json", '[{"text": "a", "text": "b"}]', ", row 1: the field 'text' appears 2 times"),
        ("a.json", r'[{"text": "\ud83d"}]', r", line 1: '\ud83d' is half"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", ", row 3: 3 cells, but the header has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', ", row 2: unexpected end of data"),
        ("a.csv", "My data\n\nid,text\n1,a\n", " has other lines above its header, 'id,text'"),
        ("a.csv", "text,text\na,b\n", ", row 2: the field 'text' appears 2 times"),
        ("a.csv", b"text\ncaf\xe9\n", ", line 2: bytes that are not UTF-8"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else ascii(value)[:24],
)
def test_broken_files_are_named(write, name, content, message):
    with pytest.raises(ValueError, match=re.escape(f"{name}{message}")):
        corpus(write(name, content))


def test_a_spreadsheet_without_the_field_is_prose_as_before(write, caplog):
    file = write("a.csv", "q,a\n1,2\n")
    assert text_of(file) == "q,a\n1,2\n\0" and "has no column 'text'" in caplog.text
    text_of(file)  # from the cache
    assert caplog.text.count("has no column") == 2
    assert text_of(file, field="a") == "2\0"
    assert corpus(file, field="a").corrections == Correction.SPREADSHEET
    assert text_of(file, field="a", corrected=False) == "q,a\n1,2\n\0"


def test_a_spreadsheet_saved_as_text_is_prose_as_before_and_pointed_out(write, caplog):
    assert text_of(write("a.txt", "\tText\nof prose")) and not caplog.text
    file = write("b.txt", "instruction\toutput\r\nq\ta\r\n".encode("utf-16"))
    assert text_of(file) == "instruction\toutput\nq\ta\n\0"
    assert "b.txt: this starts as a spreadsheet does" in caplog.text


@pytest.mark.parametrize("name", ["a.parquet", "a.json", "a.csv", "a.jsonl.zst"])
@pytest.mark.slow
def test_memory_is_flat(write, name):
    peaks = []
    for count in (1000, 10_000):
        file = write(name, FORMATS[name]([{"text": f"{n:4000}"} for n in range(count)]))
        tracemalloc.start()
        in_arrow = max(pa.total_allocated_bytes() for _ in records.records_of(file, "text")())
        peaks.append(tracemalloc.get_traced_memory()[1] + in_arrow)
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 4_000_000  # the data grows by 36,000,000


CARD = """---
configs:
- config_name: short
  default: true
  data_files:
  - split: train
    path: short/first-*
  - split: test
    path: [short/last-*]
- config_name: long
  data_dir: long
---
"""


def _names(folder, **choice):
    return [f.relative_to(folder).as_posix() for f in find_files([folder], Choice(**choice)).files]


@pytest.mark.parametrize(
    ("names", "choice", "want"),
    [
        ("data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet", {}, [0, 1]),
        ("LICENSE.txt train.jsonl.gz test.jsonl.gz dataset_infos.json", {}, [1]),
        ("train.csv valid.csv", {"split": "validation"}, [1]),
        ("train.jsonl test.jsonl", {"split": "test"}, [1]),
        ("a.parquet b.parquet a.csv", {}, [0, 1]),
        ("train/data-00000-of-00001.arrow train/state.json train/cache-ab.arrow", {}, [0]),
        (
            "data/test_sft-00000-of-00001.parquet x/train_sft-00000-of-00001.parquet",
            {"split": "train_sft"},
            [1],
        ),
        ("training_data/train.parquet training_data/test.parquet", {}, [0]),
        ("train/unit_test.parquet test/train_like.parquet", {}, [0]),
        ("en/train.parquet de/train.parquet", {"config": "de"}, [1]),
    ],
)
def test_a_folder_gives_one_split(write, tmp_path, names, choice, want):
    for name in ["README.md", *names.split()]:
        write(f"set/{name}", "")
    assert _names(tmp_path / "set", **choice) == [names.split()[index] for index in want]


def test_what_a_folders_split_leaves_out_is_named(write, tmp_path):
    for name in ("a.jsonl", "b.csv", "dev_tools.jsonl", "README.md"):
        write(f"set/{name}", '{"messages": []}')
    found = find_files([tmp_path / "set"])
    assert [file.name for file in found.files] == ["a.jsonl"]
    assert [file.name for file in found.skipped] == ["b.csv", "dev_tools.jsonl"]


def test_a_card_names_the_configs_and_their_files(write, tmp_path):
    for name in [
        "short/first-0.parquet",
        "short/last-0.parquet",
        "long/train.csv",
        "long/test.csv",
    ]:
        write(f"set/{name}", "")
    folder = write("set/README.md", CARD.replace("\n", "\r\n").encode("utf-8-sig")).parent
    assert _names(folder) == ["short/first-0.parquet"]
    assert _names(folder, split="test") == ["short/last-0.parquet"]
    assert _names(folder, config="long") == ["long/train.csv"]
    with pytest.raises(
        ValueError, match=r"configs \['short', 'long'\]: name one with --data-config"
    ):
        _names(folder, config="other")
    with pytest.raises(ValueError, match=r"splits \['train', 'test'\]: name one with --data-split"):
        _names(folder, split="dev")
    with pytest.raises(ValueError, match="--data-split needs a data set's folder or name"):
        _names(folder / "long/train.csv", split="test")


def _with_card(write, paths):
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {json.dumps(paths)}\n---\n"
    return write("set/README.md", card).parent


@pytest.mark.parametrize(
    ("pattern", "want"),
    [
        ("**/train.csv", ["a/b/train.csv", "train.csv"]),
        ("**/b/*.csv", ["a/b/pretrain.csv", "a/b/train.csv"]),
        ("./*", ["train.csv"]),
        ("a/**", ["a/b/c/d.csv", "a/b/pretrain.csv", "a/b/train.csv"]),
    ],
)
def test_a_cards_patterns_keep_to_whole_folders_and_names(write, pattern, want):
    for name in ("train.csv", "a/b/train.csv", "a/b/pretrain.csv", "a/b/c/d.csv"):
        write(f"set/{name}", "")
    assert _names(_with_card(write, [pattern])) == want


@pytest.mark.parametrize(
    "shard",
    ["train-00000-of-00002.parquet", "c4-train.00000-of-00002.json.gz", "a_0000_of_0002.csv"],
)
def test_a_split_that_lacks_a_shard_is_refused(write, shard):
    folder = write(f"set/{shard}", "").parent
    write(f"set/{shard.replace('0000', '0001', 1)}.part", "")
    with pytest.raises(ValueError, match=r"has 1 of the 2 files .*\*\. Fetch the rest"):
        _names(folder)
    assert _names(_with_card(write, [shard])) == [shard]


@pytest.mark.parametrize("path", ["b.parquet", "fr/*", "**.parquet"])
def test_each_path_of_the_chosen_split_must_match_and_no_others(write, path):
    write("set/a.parquet", "")
    splits = [{"split": "train", "path": "a.*"}, {"split": "test", "path": ["a.*", path]}]
    folder = _with_card(write, splits)
    assert _names(folder) == ["a.parquet"]
    with pytest.raises(ValueError, match=re.escape(f"its README.md lists {path!r}, but")):
        _names(folder, split="test")


def test_links_in_a_data_set_are_followed_but_not_round_a_loop(write, tmp_path):
    folder = write("set/a/train.parquet", "").parents[1]
    (folder / "b").symlink_to(write("elsewhere/train.parquet", "").parent)
    (folder / "a/up").symlink_to(folder)
    assert _names(folder) == ["a/train.parquet", "b/train.parquet"]
    assert _names(folder / "a/..") == ["a/train.parquet", "b/train.parquet"]
    (folder / "c").symlink_to(tmp_path / "gone")
    assert find_files([folder]).skipped == [folder / "c"]


def test_a_folder_of_text_gives_all_of_it_as_before_and_one_of_chats_its_split(write, tmp_path):
    for name in ("test.jsonl", "train.jsonl"):
        write(f"text/{name}", '{"text": "a"}')
        write(f"chats/{name}", '{"messages": []}')
    write("text/other.parquet", "")
    assert _names(tmp_path / "text") == ["test.jsonl", "train.jsonl"]
    assert _names(tmp_path / "chats") == ["train.jsonl"]


def test_articles_with_a_card_and_a_list_of_metadata_stay_the_data(write, tmp_path):
    write("set/README.md", "---\nlicense: mit\n---\n")
    write("set/article.md", "a")
    write("set/list.csv", "name,year\narticle,1990\n")
    write("set/training_sources.csv", "name,year\narticle,1990\n")
    write("set/metadata.json", '{"version": 1}')
    assert text_of(tmp_path / "set") == "a\n\0"
    for name in ("training_sources.csv", "metadata.json"):
        (tmp_path / "set" / name).unlink()
    write("set/list.csv", "text\nb\n")
    assert text_of(tmp_path / "set") == "b\0"


def test_a_hub_name_offline_takes_the_cached_copy(write, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = "hub/datasets--owner--set", "a" * 40
    write(f"{repository}/refs/main", commit)
    write(f"{repository}/snapshots/{commit}/README.md", CARD)
    write(f"{repository}/snapshots/{commit}/short/first-0.parquet", as_parquet([{"text": "a"}]))
    assert text_of("owner/set") == "a\0"
    with pytest.raises(ValueError, match="owner/other does not exist, and fetching a data set"):
        corpus("owner/other")
