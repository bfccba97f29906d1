"""Fetching, with the real client, from a small hub on loopback."""

import hashlib
import json
import logging
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from oarlock.config import hub as hub_module
from oarlock.config.checkpoint import fetch, pin
from oarlock.config.engine import EngineConfig
from oarlock.config.errors import StartError
from oarlock.config.recovery import MemberConfig
from oarlock.group.children import ChildLaunch
from oarlock.supervisor import fetch as fetcher

NAME, TOKEN = "crew/eight", "hf_accepted"
FIRST, SECOND = "1" * 40, "2" * 40
FILES = {
    "config.json": json.dumps({"model_type": "llama"}),
    "tokenizer.json": "{}",
    "chat_template.jinja": "{{ messages }}",
    "additional_chat_templates/tool_use.jinja": "{{ tools }}",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}),
    "a.safetensors": "first shard",
    "b.safetensors": "second shard",
}
UNWANTED = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "own.py"], "x")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.main, self.gated, self.outage, self.downloads = (
            FILES | UNWANTED,
            FIRST,
            False,
            None,
            [],
        )
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if hub.outage == "silent":
            return hub.closing.wait()
        if hub.outage:
            return self.reply(hub.outage)
        found = re.fullmatch(rf"/api/models/{NAME}/revision/(\w+)()|/{NAME}/resolve/(\w+)/(.+)", path)
        if not found:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        revision, name = found[1] or found[3], found[4]
        commit = hub.main if revision == "main" else revision
        if commit not in (FIRST, SECOND):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if not name:
            siblings = [{"rfilename": name} for name in hub.files]
            return self.reply(200, body=json.dumps({"id": NAME, "sha": commit, "siblings": siblings}))
        if hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(name)
        etag = hashlib.sha1((commit + hub.files[name]).encode()).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, hub.files[name])

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=""):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    # The client derives these from HF_ENDPOINT and HF_HOME when it is imported.
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield hub
    hub.stop()


def start(model=NAME, **flags):
    """As a leader does."""
    config = EngineConfig(model=model, **flags)
    return fetch(config, pin(config))


def test_only_what_serving_needs_is_downloaded_and_only_once(hub, caplog):
    with caplog.at_level(logging.INFO, "oarlock"):
        checkpoint = start()
    assert f"Downloading 2 files of {NAME}" in caplog.text
    assert start() == checkpoint
    assert sorted(hub.downloads) == sorted(FILES)
    assert (checkpoint.commit, Path(checkpoint.folder, "b.safetensors").read_text()) == (
        FIRST,
        "second shard",
    )


def test_slow_download_logs_its_progress(caplog):
    with caplog.at_level(logging.INFO, "oarlock"), hub_module._Progress(desc="a.bin", total=8e6) as progress:
        progress.start_t = progress.last_print_t = progress.start_t - 10
        progress.update(3e6)
    assert "Downloading a.bin: 3 of 8 MB" in caplog.text


def test_member_gets_the_pinned_commit_though_the_branch_has_moved(hub, tmp_path):
    commit = pin(EngineConfig(model=NAME))
    hub.main = SECOND
    member = fetch(EngineConfig(model=NAME, download_dir=str(tmp_path / "member")), commit)
    assert member.commit == FIRST
    assert member.folder.startswith(str(tmp_path / "member"))
    assert start().commit == SECOND


def test_gated_repository_needs_a_token(hub, monkeypatch):
    hub.gated = True
    with pytest.raises(StartError, match=f"{NAME} is gated.*HF_TOKEN"):
        start()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert start().commit == FIRST


@pytest.mark.parametrize("outage", ["refused", "silent", 503, "offline mode"])
def test_warm_cache_serves_without_the_hub(hub, monkeypatch, outage):
    checkpoint = start()
    if outage == "refused":
        hub.stop()
    elif outage == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.outage = outage
        monkeypatch.setattr(hub_module, "LISTING_TIMEOUT_S", 0.1)
    assert start() == checkpoint


def test_outage_with_a_cold_or_partial_cache_is_not_permanent(hub):
    hub.outage = 503
    with pytest.raises(ConnectionError, match="503"):
        start()
    hub.outage = None
    start(load_format="dummy")
    hub.outage = 503
    with pytest.raises(ConnectionError, match=r"lacks a\.safetensors"):
        start()


def test_outage_before_the_only_weight_file_arrived_is_not_permanent(hub):
    hub.files = {"config.json": FILES["config.json"], "model.safetensors": "weights"}
    pin(EngineConfig(model=NAME))
    hub.outage = 503
    with pytest.raises(ConnectionError, match=r"lacks model\.safetensors"):
        start()


@pytest.mark.parametrize(
    ("model", "outage_s", "waits_s", "outcome"),
    [(NAME, 3, [1, 3], "Fetched"), (NAME, 60, [1, 3, 9], "Raised"), ("crew/none", 1, [1], "Refused")],
)
def test_a_member_tries_again_through_an_outage_only(hub, monkeypatch, model, outage_s, waits_s, outcome):
    def sleep(seconds):
        waited.append(seconds)
        hub.outage = 503 if sum(waited) < outage_s else None

    hub.outage, waited = 503, []
    monkeypatch.setattr(fetcher, "time", SimpleNamespace(sleep=sleep))
    launch = ChildLaunch(engine=EngineConfig(model=model), member=MemberConfig(), channel_fd=-1)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        result = fetcher._fetch(launch, theirs)
    assert (waited, getattr(result, "kind", type(result).__name__)) == (waits_s, outcome)


def test_quantized_checkpoint_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = json.dumps(
        {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}
    )
    with pytest.raises(StartError, match="gptq"):
        start()
    assert "a.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"model": "crew/none"}, "crew/none is neither a folder nor on the hub"),
        ({"tokenizer": "crew/none"}, "crew/none is neither"),
        ({"revision": "v9"}, "no revision 'v9'"),
        ({"model": "models/of/mine"}, "neither a folder nor a hub id"),
        ({"model": "/no/such/folder"}, "/no/such/folder does not exist"),
        ({"model": __file__}, "is a file"),
    ],
)
def test_wrong_name_is_a_permanent_error(hub, flags, named):
    with pytest.raises(StartError, match=named):
        start(**flags)
