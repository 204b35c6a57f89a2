"""One run on two real processes, under torchrun."""

import json
import subprocess
import sys
import time

import psutil
import pytest
import team_script
import torch
from helpers import TINY, flags, metrics_of, noise
from hypothesis import given
from hypothesis import strategies as st

import loopdt
from loopdt.training.team import Team

TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of each process, after all of the script's runs."""
    root = tmp_path_factory.mktemp("team")
    for rank in "01":
        (root / rank).mkdir()
    subprocess.run([*TORCHRUN, team_script.__file__, root], check=True, timeout=300)
    return root / "0", root / "1"


@pytest.mark.parametrize("name", team_script.MATCHING)
def test_two_processes_match_one(folders, tmp_path, name):
    alone = loopdt.train(noise(team_script.LENGTHS), tmp_path, **team_script.MATCHING[name])
    together = loopdt.Policy.load(folders[0] / name)
    for ours, theirs in zip(metrics_of(folders[0] / name), metrics_of(tmp_path), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    torch.testing.assert_close(together.state_dict(), alone.state_dict(), rtol=0, atol=2e-5)


def test_every_process_gets_the_policy_and_only_the_first_writes(folders):
    for name in team_script.MATCHING | team_script.NOISY:
        files = [folder / f"{name}.safetensors" for folder in folders]
        files.append(folders[0] / name / "policy.safetensors")
        assert len({file.read_bytes() for file in files}) == 1
        assert not (folders[1] / name).exists()


def test_every_process_hears_of_a_refusal(folders):
    for folder in folders:
        differing, taken = (folder / "refusals").read_text().splitlines()
        assert "The processes differ in seed" in differing
        assert "seed was 0 and is now 7" in taken


def test_a_killed_process_costs_only_the_steps_since_the_checkpoint(tmp_path, small_play):
    small_play.save(tmp_path / "data")
    settings = TINY | {"steps": 100, "checkpoint_every": 20, "rollouts": 2, "device": "cpu"}

    def start(run):
        command = "-m", "loopdt", "train", "data", "--out", run, "--json", *flags(settings)
        return psutil.Popen([*TORCHRUN, *command], cwd=tmp_path, stdout=subprocess.PIPE)

    assert json.loads(start("unbroken").communicate(timeout=300)[0])["steps"] == 100
    process = start("killed")
    while not (tmp_path / "killed" / "checkpoint.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.children()[-1].kill()
    process.communicate(timeout=300)
    assert process.returncode
    start("killed").communicate(timeout=300)

    first, second = json.loads((tmp_path / "killed" / "run.json").read_text())["sessions"]
    assert first["processes"] == 2
    assert 0 < second["from_step"] < 100
    policies = [tmp_path / run / "policy.safetensors" for run in ("killed", "unbroken")]
    assert policies[0].read_bytes() == policies[1].read_bytes()
    assert metrics_of(tmp_path / "killed") == metrics_of(tmp_path / "unbroken")


@given(st.integers(1, 16), st.integers(0, 100))
def test_shares_cover_a_batch_once_and_none_is_empty(size, more):
    rows = list(range(size + more))
    shares = [rows[Team(rank, size).share(len(rows))] for rank in range(size)]
    assert [row for share in shares for row in share] == rows
    assert all(shares)
