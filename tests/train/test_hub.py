"""Models from the hub, through the real client and a small hub on the loopback interface."""

import hashlib
import json
import re
import threading
import time
from collections import Counter
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch.distributed as dist
from filelock import FileLock

from tests.llama.peers import assert_same_weights, full_disk
from tests.train.jobs import TEXT, Job, refusal, save_tiny_model, train
from tpnorm import Llama
from tpnorm.hf.hub import resolve
from tpnorm.train.data.tokenizer import ByteTokenizer

client = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")
pytestmark = pytest.mark.usefixtures("as_a_user")

NAME = "owner/model"
FLAGS = ["--model", NAME, "--data", TEXT, "--seq-len", 8, "--steps", 1]


class Handler(BaseHTTPRequestHandler):
    """Serves `server.folder` as one commit, and lists the requests in `server.log`."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.log.append(f"{self.command} {path.replace(server.commit, 'COMMIT')}")
        if "/resolve/" in path:
            file = server.folder / path.partition("/resolve/")[2].partition("/")[2]
            if not file.is_file():
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            if self.command == "GET" and file.suffix == ".safetensors":
                time.sleep(server.delay)
            body = file.read_bytes()
            return self.reply(200, body, {"ETag": hashlib.sha1(body).hexdigest()})
        listing = [
            {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0" * 40}
            for file in server.folder.iterdir()
        ]
        siblings = [{"rfilename": entry["path"]} for entry in listing]
        info = {"id": NAME, "sha": server.commit, "siblings": siblings}
        return self.reply(200, json.dumps(listing if "/tree/" in path else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        headers |= {"X-Repo-Commit": self.server.commit, "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def point_client_at(patch, endpoint, cache):
    patch.setenv("HF_ENDPOINT", endpoint)
    patch.setenv("HF_HUB_CACHE", cache)
    patch.setenv("HF_HUB_OFFLINE", "0")
    patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    patch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    patch.setattr(constants, "HF_HUB_CACHE", cache)
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


def point_rank_at(endpoint, cache):
    point_client_at(pytest.MonkeyPatch(), endpoint, cache)


def serve(folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.commit, server.log, server.delay = folder, "a" * 40, [], 0
    server.endpoint = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


@pytest.fixture
def remote(tmp_path):
    folder = save_tiny_model(tmp_path / "remote")
    ByteTokenizer.save(folder)
    (folder / "special_tokens_map.json").write_text("{}")
    return folder


@pytest.fixture
def hub(remote, tmp_path, monkeypatch):
    with serve(remote) as server:
        cache = str(tmp_path / "cache")
        point_client_at(monkeypatch, server.endpoint, cache)
        server.prepare_rank = partial(point_rank_at, server.endpoint, cache)
        yield server
        server.shutdown()


def assert_one_rank_asked(log):
    assert f"GET /{NAME}/resolve/COMMIT/model.safetensors" in log
    assert set(Counter(log).values()) == {1}, log


@pytest.mark.slow
def test_one_rank_of_the_trainer_downloads_however_slowly(hub, tmp_path):
    hub.delay = 6
    flags = [*FLAGS, "--timeout", 5, "--device", "cpu"]  # NCCL takes longer than that to start
    train(2, tmp_path / "run", *flags, prepare=hub.prepare_rank)
    assert_one_rank_asked(hub.log)


@pytest.mark.ranks(2)
def test_one_rank_of_from_pretrained_downloads(remote, tmp_path):
    """With no group between them, as replicas under DDP have none."""
    with serve(remote) as server, pytest.MonkeyPatch.context() as patch:
        point_client_at(patch, server.endpoint, str(tmp_path / "cache"))
        assert_same_weights(Llama.from_pretrained(NAME), Llama.from_pretrained(remote))
        server.shutdown()
    logs = [None, None]
    dist.all_gather_object(logs, server.log)
    assert_one_rank_asked(logs[0] + logs[1])


def test_a_second_call_sees_a_branch_that_has_moved(hub):
    assert resolve(NAME).name == "a" * 40
    hub.commit = "b" * 40
    assert resolve(NAME).name == "b" * 40


def test_timeout_reaches_the_wait_for_a_frozen_downloader(hub, tmp_path):
    resolve(NAME, weights=False)
    (lock,) = tmp_path.glob("cache/.locks/tpnorm/*.lock")
    with FileLock(lock):
        assert f"downloads {NAME}" in refusal(*FLAGS, "--timeout", 1)


@pytest.mark.parametrize("revision", [None, "a" * 40])
@pytest.mark.parametrize("listed", [False, True])
def test_a_cache_that_lacks_only_our_own_files_is_enough_offline(
    hub, remote, monkeypatch, revision, listed
):
    """transformers fetches a single file by its name, and several through the repo's listing."""
    client.hf_hub_download(NAME, "config.json")
    if listed:
        client.snapshot_download(NAME, allow_patterns=["config.json"])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="from the hub"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        Llama.from_pretrained(NAME, revision=revision)  # the weights are needed
    client.hf_hub_download(NAME, "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = Llama.from_pretrained(NAME, revision=revision)
    assert_same_weights(model, Llama.from_pretrained(remote))


def test_a_tokenizer_that_does_not_fit_is_refused_before_the_weights(hub, remote):
    save_tiny_model(remote, vocab_size=100)
    assert "the tokenizer has 256 tokens" in refusal(*FLAGS)
    assert hub.log and not any("safetensors" in request for request in hub.log)


@pytest.mark.slow
def test_a_tp_that_does_not_fit_is_refused_before_the_weights(hub):
    save_tiny_model(hub.folder, num_attention_heads=2)
    with Job(3, *FLAGS, prepare=hub.prepare_rank) as job:
        assert job.wait() == [1, 1, 1] and "with --tp 3" in job.output()
    assert hub.log and not any("safetensors" in request for request in hub.log)


def test_a_full_disk_names_the_hub_cache(hub, tmp_path):
    resolve(NAME, weights=False)
    with pytest.raises(OSError, match=re.escape(f"into {tmp_path / 'cache'}")), full_disk(20000):
        resolve(NAME)


def test_a_data_set_by_name_downloads_one_split(hub, tmp_path):
    for split in ("train", "test"):
        (hub.folder / f"{split}.jsonl").write_text(json.dumps({"text": f"{split} " * 20}))
    (hub.folder / "tokenizer_config.json").unlink()
    for name in ("tokenizer.json", "config.json"):
        (hub.folder / name).unlink()
    assert len(train(1, tmp_path, "--data", "owner/set", "--seq-len", 8, "--steps", 1)) == 1
    fetched = [request for request in hub.log if request.startswith("GET /datasets/")]
    assert fetched == ["GET /datasets/owner/set/resolve/COMMIT/train.jsonl"]
