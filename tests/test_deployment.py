"""A deployed policy flags invalid input, keeps its state, and contacts nobody."""

import os
import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import TINY, noise

import loopdt
from loopdt import Episodes, InputError


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Returns an ONNX file, and the telemetry variable at the time that `export` imported ORT."""
    directory = tmp_path_factory.mktemp("exported")
    loopdt.train(loopdt.collect("Orders-v0", episodes=20), directory / "run", **TINY)
    program = """
import os, sys, loopdt

class Guard:
    def find_spec(self, name, path, target=None):
        if name == "onnxruntime.capi":
            print("variable", os.environ.get("ORT_DISABLE_TELEMETRY"))
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # so that a failure uploads nothing

sys.meta_path.insert(0, Guard())
loopdt.export("run", "policy.onnx")
"""
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=directory, env=environment
    )
    return directory / "policy.onnx", re.findall(rb"variable (\w+)", output)


def test_export_disables_telemetry_before_importing_onnxruntime(exported):
    assert exported[1] == [b"1"]


def test_onnx_file_has_the_lowest_ir_version_for_its_opset(exported):
    model = onnx.load(exported[0])
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [entry.version for entry in model.opset_import]) == (8, [18])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reward", np.nan),
        ("reward", np.inf),
        ("target_return", np.nan),
        ("observation", [np.nan, 0, 1]),
        ("observation", [0, -np.inf, 1]),
        ("observation", [0, 0, 7]),  # no such category
    ],
)
def test_onnx_flags_an_invalid_row_and_keeps_its_memory(exported, name, value):
    session = onnxruntime.InferenceSession(exported[0])
    inputs = {
        "observation": np.float32([[0.5, 0, 1]] * 2),
        "reward": np.float32([np.nan, 1]),  # it is not read at the first step
        "target_return": np.float32([2, 2]),
        "memory": np.zeros((2, session.get_inputs()[3].shape[1]), np.float32),
    }
    inputs["memory"], valid = session.run(["next_memory", "valid"], inputs)
    assert valid.tolist() == [True, True]
    inputs["reward"][:] = 1
    inputs[name][0] = value
    memory, valid = session.run(["next_memory", "valid"], inputs)
    assert valid.tolist() == [False, True]
    assert (memory == inputs["memory"]).all(1).tolist() == [True, False]


def make_image_episodes():
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(8, 36, 36), dtype=np.uint8)
    return Episodes.from_arrays(frames, rng.random((8, 2)), rng.random(8), step_limit=8)


@pytest.mark.parametrize(
    ("make_episodes", "local_attention"),
    [(noise, False), (noise, True), (make_image_episodes, False)],
    ids=["window", "KV cache", "frame stack"],
)
def test_failed_act_changes_no_state(make_episodes, local_attention):
    episodes = make_episodes()
    policy = loopdt.train(episodes, **TINY, local_attention=local_attention)
    actor, reference = policy.actor(), policy.actor()
    for observation in episodes.observations[:8]:
        with (
            policy.network.embed_return.register_forward_hook(lambda *call: call[2] * torch.nan),
            pytest.raises(InputError, match="not finite"),
        ):
            actor.act(observation, 1.0)
        np.testing.assert_array_equal(actor.act(observation, 1.0), reference.act(observation, 1.0))
    assert actor.loops_used == reference.loops_used
