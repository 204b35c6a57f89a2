"""D4RL by name, against a local server."""

import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import h5py
import numpy as np
import pytest
from helpers import table

import loopdt
from loopdt import InputError
from loopdt.data import download

NAME, FILE = "hopper-medium-replay-v2", "hopper_medium_replay-v2.hdf5"


def hdf5(observation_size=11, seed=0):
    arrays = table([1000] * 5, observation_size=observation_size, seed=seed)
    arrays["actions"] = np.tanh(arrays["observations"][:, :3])
    with h5py.File(content := io.BytesIO(), "w") as file:
        file.update(arrays)
    return content.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, asked = self.server, self.headers["Range"]
        host.requests.append((self.path, asked))
        if not self.path.startswith("/d4rl/"):
            return self.send_error(404)
        tag = f'"{hash(host.content)}"'
        partial = asked and host.ranges and self.headers["If-Range"] == tag
        first, size = int(asked[6:-1]) if partial else 0, len(host.content)
        if first >= size:
            return self.send_error(416)
        self.send_response(206 if partial else 200)
        if partial:
            self.send_header("Content-Range", f"bytes {first}-{size - 1}/{size}")
        self.send_header("Content-Length", str(size - first))
        self.send_header("ETag", tag)
        self.end_headers()
        self.wfile.write(host.content[first : host.stop_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.stop_at, server.ranges, server.requests = hdf5(), None, True, []
        server.url, server.cache = f"http://127.0.0.1:{server.server_port}", tmp_path / "cache"
        monkeypatch.setenv("D4RL_DATASET_DIR", str(server.cache))
        monkeypatch.setenv("LOOPDT_D4RL_URL", f"{server.url}/d4rl")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def kept(host):
    return {path.name: path.read_bytes() for path in host.cache.glob("[!.]*")}


def test_a_name_is_downloaded_once_and_brings_its_environment(host, cli):
    pytest.importorskip("mujoco")
    outcome = cli("train", NAME, "--out", "run", "--steps", 2, "--rollouts", 0, "--json")
    run = outcome.json()
    assert "Downloaded 0.3 of 0.3 MB" in outcome.err
    assert run["environment"]["id"] == "loopdt/Hopper-D4RL-v0"
    assert run["data"]["origin"] == f"D4RL {NAME}"
    assert run["target_return"] == run["data"]["return_max"]
    assert kept(host) == {FILE: host.content}
    assert loopdt.load_episodes("Hopper_Medium_Replay-v2").origin == f"D4RL {NAME}"
    assert host.requests == [(f"/d4rl/{FILE}", None)]


@pytest.mark.parametrize("change", ["nothing", "the file", "no ranges"])
def test_a_broken_download_goes_on(host, change):
    host.stop_at = 100_000
    with pytest.raises(InputError, match=r"stopped at 3\d%; repeat the command"):
        loopdt.load_episodes(NAME)
    assert FILE not in kept(host)
    host.stop_at, host.ranges, progress = None, change != "no ranges", []
    if change == "the file":
        host.content = hdf5(seed=1)
    loopdt.load_episodes(NAME, on_download=lambda done, total: progress.append(done))
    assert host.requests[-1][1] == "bytes=100000-"
    assert (progress[0] > 100_000) == (change == "nothing")
    assert kept(host) == {FILE: host.content}


def test_a_download_that_was_whole_when_it_was_stopped_is_used(host):
    def stop(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loopdt.load_episodes(NAME, on_download=stop)
    assert loopdt.load_episodes(NAME).steps == 5000
    assert kept(host) == {FILE: host.content}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>Sign in to use this network</html>", "not Hopper's data in HDF5"),
        (hdf5(observation_size=17), "not Hopper's data in HDF5"),
        (hdf5()[:150_000], "damaged"),
    ],
    ids=["a web page", "another task", "half a file"],
)
def test_wrong_contents_never_enter_the_cache(host, content, cause):
    host.content = content
    with pytest.raises(InputError, match=cause):
        loopdt.load_episodes(NAME)
    assert kept(host) == {}


def test_the_mirror_is_tried_next(host, monkeypatch):
    monkeypatch.delenv("LOOPDT_D4RL_URL")
    monkeypatch.setattr(download, "_HOSTS", (f"{host.url}/gone", f"{host.url}/d4rl"))
    assert len(loopdt.load_episodes(NAME)) == 5
    assert [path for path, _ in host.requests] == [f"/gone/{FILE}", f"/d4rl/{FILE}"]


def test_with_no_network_the_message_gives_the_two_ways_on(host, cli):
    host.shutdown()
    host.server_close()
    status, _, err = cli("train", "walker2d-medium-replay-v2", "--out", "run")
    assert status == 2
    assert "walker2d_medium_replay-v2.hdf5" in err
    assert "Give the path of a copy" in err
    assert "loopdt collect loopdt/Walker2d-D4RL-v0 --policy sac" in err


def test_a_study_can_take_a_name_in_place_of_its_own_data(host, cli, tmp_path):
    pytest.importorskip("mujoco")
    (tmp_path / "plan.toml").write_text(
        """
        seeds = [0]
        data.Hopper = { env = "loopdt/Hopper-D4RL-v0", policy = "sac" }
        arms.bc = { method = "bc", steps = 2, rollouts = 0 }
        evaluations.short.episodes = 2
        """
    )
    assert "Did you mean 'Hopper'" in cli("study", "plan.toml", "--out=a", "--data=hopper=x").err
    assert cli("study", "plan.toml", "--out=b", f"--data=Hopper={NAME}").status == 0
    assert f"D4RL {NAME}" in (tmp_path / "b" / "report" / "report.md").read_text()
