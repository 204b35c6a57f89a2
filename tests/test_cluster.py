"""Studies on a real Ray cluster on this machine: a head with no cores, and two nodes with one."""

import json
import os
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from studies import HEAD, SMALL, results_in, write

import loopdt

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, keeps Ray to the loopback
pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    with pytest.MonkeyPatch.context() as patch, socket.socket() as free:
        # Even with usage statistics off, that server asks each cloud's metadata address.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())  # or Ray saves one in the home folder
        patch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # it crashes the server of ray:// as it forks
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        node = {"num_gpus": 0, "object_store_memory": 2**27, "node_ip_address": "127.0.0.1"}
        head = {"num_cpus": 0, "include_dashboard": False, "ray_client_server_port": port}
        made = Cluster(initialize_head=True, head_node_args=node | head)
        made.nodes = [made.add_node(num_cpus=1, **node) for _ in range(2)]
        made.client_address = f"ray://127.0.0.1:{port}"
        yield made
        made.shutdown()


def test_a_study_from_outside_the_cluster_gives_the_local_results(
    cli, cluster, finished_study, tmp_path
):
    plan, out = write(tmp_path, SMALL), tmp_path / "remote"
    outcome = cli("study", plan, "--out", out, "--ray", cluster.client_address, "--json")
    assert outcome.json()["finished"] == 4
    assert results_in(out) == results_in(finished_study)
    for file in finished_study.glob("runs/*/*/*/policy.safetensors"):
        assert (out / file.relative_to(finished_study)).read_bytes() == file.read_bytes()


def test_a_run_goes_on_from_its_checkpoint_when_its_node_dies(cluster, tmp_path):
    text = HEAD.replace("steps = 6", "steps = 400\ncheckpoint_every = 25\nbatch_size = 256")
    text += "[arms]\nloop = { loops = 2 }\nwild = { learning_rate = 1e30, seeds = [0] }"
    plan, out = write(tmp_path, text), tmp_path / "remote"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(loopdt.study, plan, out, ray=cluster.address)
        while len(list(out.glob("runs/*/loop/*/checkpoint.safetensors"))) < 2:
            assert not running.done()
            time.sleep(0.01)
        cluster.remove_node(cluster.nodes[0], allow_graceful=False)
        status = running.result(timeout=300)
    assert status == loopdt.study(plan, tmp_path / "local")
    assert status.finished == 2
    assert "not finite" in next(iter(status.failures.values()))
    assert results_in(out) == results_in(tmp_path / "local")
    records = [json.loads(file.read_text()) for file in out.glob("runs/*/loop/*/run.json")]
    assert 0 < max(each["sessions"][-1]["from_step"] for each in records) < 400


def test_workers_do_not_import_from_the_working_directory(cluster, tmp_path, monkeypatch):
    import ray

    from loopdt.studies.cluster import cluster_workers

    monkeypatch.chdir(tmp_path)
    (tmp_path / "received.py").touch()
    with cluster_workers(cluster.address, "cpu", 1):
        assert ray.get(ray.remote(lambda: find_spec("received")).remote()) is None


@pytest.mark.parametrize("address", ["local", ""])
def test_a_new_cluster_is_never_started(cli, tmp_path, monkeypatch, address):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("ray.init was called"))
    status, _, err = cli("study", write(tmp_path, SMALL), "--out", "out", "--ray", address)
    assert status == 2
    assert "omit --ray" in err


def test_what_the_cluster_lacks_is_refused_before_any_work(cluster, tmp_path):
    with pytest.raises(loopdt.InputError, match="has no GPU"):
        loopdt.study(write(tmp_path, SMALL), tmp_path / "out", ray=cluster.address, device="cuda")
    assert not (tmp_path / "out").exists()
