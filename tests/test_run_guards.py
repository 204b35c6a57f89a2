"""Checks that keep a run from losing weights, exhausting memory or leaking process state."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, Throttle, flags, noise, table

import loopdt
from loopdt import DivergenceError, Episodes, InputError, LoopdtWarning
from loopdt.baselines.guides import ContinuousGuide
from loopdt.models import kernels
from loopdt.runs.train import Run
from loopdt.specs import memory


def test_wrapped_module_is_refused_on_fine_tuning_and_on_saving(tmp_path):
    policy = loopdt.train(noise(), **TINY)
    policy.network.blocks[0] = torch.nn.Sequential(policy.network.blocks[0])
    keys = r"missing keys: blocks\.0\.attention_norm.*unexpected keys: blocks\.0\.0\.attention_norm"
    with pytest.raises(InputError, match=f"Fine-tuning .* {keys}"):
        loopdt.train(noise(), init=policy, steps=1)
    with pytest.raises(InputError, match=f"Saving .* {keys}"):
        policy.save(tmp_path / "policy.safetensors")
    assert not any(tmp_path.iterdir())


def test_resume_refuses_other_final_observations(tmp_path):
    episodes = Episodes.from_arrays(**table(), next_observations=np.zeros((16, 3)))
    loopdt.train(episodes, tmp_path, **TINY)
    changed = replace(episodes, final_observations=episodes.final_observations + 1)
    with pytest.raises(InputError, match="data was"):
        loopdt.train(changed, tmp_path, **TINY)


@pytest.mark.parametrize(
    ("flag_names", "expected"),
    [(["done"], (1, 2)), (["terminals"], (1, 2)), (["terminated", "truncated"], (3, 0))],
)
@pytest.mark.parametrize("has_ids", [False, True])
def test_combined_flag_at_the_step_limit_is_a_truncation(tmp_path, flag_names, expected, has_ids):
    arrays = table([200, 50, 200]) | {"actions": np.zeros((450, 1))}
    ends = arrays.pop("terminals"), arrays.pop("timeouts")
    ids = {"episode": np.repeat([0, 1, 2], [200, 50, 200])} if has_ids else {}
    np.savez(tmp_path / "log.npz", **arrays, **dict(zip(flag_names, ends, strict=False)), **ids)
    loopdt.load_episodes(tmp_path / "log.npz").save(tmp_path / "data")
    run = Run.prepare(tmp_path / "data", env="Pendulum-v1", settings={"method": "iql"})
    summary, transitions = run.description["data"], run.learner.method.data
    assert (summary["terminated"], summary["truncated"]) == expected
    assert (transitions.gather(np.arange(450)).continues == 0).sum() == expected[0]


def test_guided_critic_updates_draw_independent_noise(monkeypatch):
    draws, compute_losses = [], ContinuousGuide.losses

    def record_draw(*arguments):
        draws.append(torch.rand(()).item())
        return compute_losses(*arguments)

    monkeypatch.setattr(ContinuousGuide, "losses", record_draw)
    loopdt.train(noise(), **TINY | {"steps": 2}, method="guided", hidden_width=8)
    assert len(set(draws)) == len(draws) == 8


def test_study_reports_unequal_receptive_fields(tmp_path):
    noise([150] * 2).save(tmp_path / "data")
    plan = "seeds = [0]\n[data.log]\npath = 'data'\n[settings]\nsteps = 1\nwidth = 8\n"
    (tmp_path / "plan.toml").write_text(f"{plan}[arms]\na = {{loops = 3}}\nb = {{loops = 5}}\n")

    def stop(*_):
        raise KeyboardInterrupt

    with (
        pytest.warns(LoopdtWarning, match=r"receptive field \(a: 10, b: 6 steps\)"),
        pytest.raises(KeyboardInterrupt),
    ):
        loopdt.study(tmp_path / "plan.toml", tmp_path / "out", on_change=stop)


@pytest.mark.parametrize(
    "settings",
    [
        {"width": 8192},
        {"batch_size": 65_536, "context_length": 4096},
        {"method": "cql", "hidden_width": 8192, "hidden_layers": 64},
    ],
    ids=str,
)
def test_training_that_exceeds_memory_is_refused_before_allocating(cli, monkeypatch, settings):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 24 * 2**30)
    noise([200] * 3).save("data")
    status, _, error = cli("train", "data", "--out", "run", *flags(settings))
    assert status == 2
    assert all(f"{name}={value}" in error for name, value in settings.items() if name != "method")
    assert not Path("run").exists()


def test_deeply_nested_toml_is_refused(cli):
    noise().save("data")
    Path("deep.toml").write_text("steps = " + "[" * 100_000 + "]" * 100_000)
    for command in ("train", "data", "--config"), ("study",):
        status, _, error = cli(*command, "deep.toml", "--out", "out")
        assert (status, "too deeply" in error) == (2, True)


def test_attempt_without_a_checkpoint_does_not_block_a_retry(tmp_path):
    with pytest.raises(DivergenceError, match="no checkpoint"):
        loopdt.train(noise(), tmp_path, **TINY, learning_rate=1e30)
    assert loopdt.train(noise(), tmp_path, **TINY).info.steps_trained == 4
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["learning_rate"] < 1


def test_user_environment_does_not_see_the_onednn_switch(monkeypatch):
    policy, precisions = loopdt.train(loopdt.collect("Throttle-v0", episodes=3), **TINY), set()
    monkeypatch.setattr(kernels, "_onednn_is_exact", lambda: True)
    step = Throttle.step

    def record_precision(*arguments):
        precisions.add(torch.get_float32_matmul_precision())
        return step(*arguments)

    monkeypatch.setattr(Throttle, "step", record_precision)
    loopdt.evaluate(policy, episodes=2)
    assert precisions == {"highest"}


@pytest.mark.skipif(sys.platform != "linux", reason="it controls GNU OpenMP")
def test_sleeping_openmp_team_exists_only_while_the_process_is_preempted():
    """With such a team the runtime stops spinning. `benchmarks/check_threads.py` times it."""
    program = """
import itertools, os, time, psutil, torch, loopdt
from helpers import TINY, noise
from loopdt.models import threads

def train_and_wait(preemption_step, condition):
    threads._count_preemptions = itertools.count(10**9 * preemption_step, preemption_step).__next__
    loopdt.train(noise(), **TINY)
    while not condition(psutil.Process().num_threads()):
        time.sleep(0.01)
    return psutil.Process().num_threads()

torch.set_num_threads(2)
threads._has_idle_cpus = lambda: True
threads._SAMPLE_CPU_SECONDS = threads._HOLD_CPU_SECONDS = 0
busy_count = train_and_wait(10**6, lambda count: True)
train_and_wait(0, lambda count: count == busy_count - os.process_cpu_count() - 1)
train_and_wait(10**6, lambda count: count == busy_count)
print(torch.get_num_threads())
"""
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command, directory = [sys.executable, "-c", program], Path(__file__).parent
    assert subprocess.check_output(command, cwd=directory, env=environment, timeout=120) == b"2\n"
