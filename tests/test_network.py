"""What dependencies send, against a loopback server and mocks."""

import json
import os
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from helpers import hugging_face_model
from huggingface_hub import constants, file_download

from loopdt.training.trackers import open_trackers

COMMIT = "0123456789" * 4
IMPORT = "import someone/model --context-length=4 --return-scale=1 --no-state-normalization"


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        content = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", sha256(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD()[: self.server.max_bytes])

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    model, weights = hugging_face_model(), tmp_path_factory.mktemp("hub") / "pytorch_model.bin"
    torch.save(model.state_dict(), weights)
    config = json.dumps(model.config.to_dict()).encode()
    return {"config.json": config, weights.name: weights.read_bytes()}


@pytest.fixture
def hub(model_files, tmp_path, monkeypatch):
    """A loopback Hub whose one model has no safetensors file, and an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.requests, server.max_bytes = model_files, [], None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        overrides = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "AGENT_HARNESSES_PATH": str(tmp_path / "agents.json"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": False,
        }
        for name, value in overrides.items():
            monkeypatch.setattr(constants, name, value, raising=False)
        monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_cached_pytorch_weights_are_imported_offline(cli, hub, monkeypatch):
    assert cli(*IMPORT.split(), "--out=online").status == 0
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli(*IMPORT.split(), "--out=offline").status == 0
    assert not hub.requests


def test_an_interrupted_transfer_exits_with_2_and_can_be_repeated(cli, hub, monkeypatch):
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
    hub.max_bytes = 4096
    status, _, err = cli(*IMPORT.split(), "--out=run")
    assert status == 2
    assert "Check the id and the connection" in err
    hub.max_bytes = None
    assert cli(*IMPORT.split(), "--out=run").status == 0


@pytest.mark.parametrize("user_enabled", [False, True])
def test_hub_telemetry_is_sent_only_if_the_user_enabled_it(cli, hub, monkeypatch, user_enabled):
    if user_enabled:
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    assert cli(*IMPORT.split(), "--out=run").status == 0
    has_telemetry = any(
        "torch/" in user_agent or not path.startswith("/someone/model/")
        for path, user_agent in hub.requests
    )
    assert has_telemetry == user_enabled
    assert not constants.HF_HUB_DISABLE_TELEMETRY


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("false", {"x_disable_meta": True})),
        ({"WANDB_ERROR_REPORTING": "true", "WANDB_X_DISABLE_META": "false"}, ("true", {})),
    ],
)
def test_wandb_error_reports_and_metadata_probes_are_opt_in(
    tmp_path, monkeypatch, variables, expected
):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    monkeypatch.setattr(os, "environ", dict(variables))
    with open_trackers(("wandb",), tmp_path, "id", {}, 0):
        settings = wandb.init.call_args.kwargs.get("settings")
        assert (os.environ.get("WANDB_ERROR_REPORTING"), settings) == expected
