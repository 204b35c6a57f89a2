import json
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import TINY, contents

import loopdt
from loopdt import InputError

LOOPED = {"blocks": 1, "loops": 2}


def trained(env, env_kwargs=None, **settings):
    episodes = loopdt.collect(env, steps=2000, env_kwargs=env_kwargs)
    return loopdt.train(episodes, **TINY | {"steps": 20, "max_timesteps": 9} | settings)


def episode(policy, seed, target):
    """Each flat observation, the reward that came with it, and the actor's action."""
    stored = policy.info.environment
    env, actor = gymnasium.make(stored.id, **stored.kwargs), policy.actor(target)
    # The first reward must not be read.
    (observation, _), reward, over, steps = env.reset(seed=seed), 99.0, False, []
    while not over:
        action = actor.act(observation, reward)
        steps.append((policy.layout.flatten(observation), reward, action))
        observation, reward, terminated, truncated, _ = env.step(action)
        over = terminated or truncated
    return steps


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"blocks": 2, "heads": 1}),
        ("Pendulum-v1", LOOPED | {"loop_norm": True}),
        ("Pendulum-v1", LOOPED | {"squash_actions": True, "delayed_reward": True}),
        ("CartPole-v1", {"blocks": 2, "modality_embedding": True, "activation": "relu"}),
        ("Recall-v0", LOOPED | {"env_kwargs": {"first_action": 5, "length": 12}}),
        ("Orders-v0", {"context_length": 1}),
        ("Pendulum-v1", LOOPED | {"method": "guided", "next_state_head": True}),
        ("Pendulum-v1", LOOPED | {"target": "auto", "local_attention": True}),
        ("CartPole-v1", {"target": "auto"}),
    ],
    ids=[
        "stacked",
        "norm",
        "looped",
        "stacked discrete",
        "looped discrete",
        "dict and multi-discrete",
        "guided",
        "auto, cached",
        "auto, discrete",
    ],
)
def test_onnx_acts_as_the_policy_from_the_first_step(tmp_path, env, settings):
    policy = trained(env, **{name: settings[name] for name in settings.keys() - {"target"}})
    loopdt.export(policy, tmp_path / "policy.onnx", target_return=settings.get("target"))
    assert list(contents(tmp_path)) == [tmp_path / "policy.onnx"]
    content = (tmp_path / "policy.onnx").read_bytes()
    assert b".py" not in content.replace(b".pyt", b"")
    session = onnxruntime.InferenceSession(content)
    target = json.loads(session.get_modelmeta().custom_metadata_map["loopdt"])["target_return"]

    # Three rows play the same episodes in different orders, so they begin them at different times.
    asked = target if policy.takes_target else None
    episodes = [list(enumerate(episode(policy, seed, asked))) for seed in range(3)]
    rows = [[step for each in episodes[row:] + episodes[:row] for step in each] for row in range(3)]
    memory = np.zeros((3, session.get_inputs()[3].shape[1]), np.float32)
    for now in zip(*rows, strict=True):
        timesteps, steps = zip(*now, strict=True)
        observations, rewards, expected = map(np.array, zip(*steps, strict=True))
        memory[np.equal(timesteps, 0)] = 0
        inputs = {"observation": observations, "reward": rewards}
        inputs["target_return"] = [np.nan if target == "auto" else target] * 3
        inputs = {name: np.float32(values) for name, values in inputs.items()}
        actions, memory = session.run(["action", "next_memory"], {**inputs, "memory": memory})
        np.testing.assert_allclose(actions, expected, atol=1e-4, rtol=0, strict=True)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Throttle-v0", {"modality_embedding": True, "env_kwargs": {"length": 12}}),
        ("Pendulum-v1", LOOPED | {"input_injection": False, "feed_forward_width": 24}),
        (
            "MountainCarContinuous-v0",
            {"squash_actions": True, "env_kwargs": {"max_episode_steps": 12}},
        ),
        ("CartPole-v1", {"max_timesteps": 3, "timestep_stride": 4}),
    ],
)
@torch.no_grad()
def test_hugging_face_runs_the_export_in_the_tasks_units(tmp_path, env, settings):
    transformers = pytest.importorskip("transformers")
    with torch.enable_grad():
        policy = trained(env, **settings)
    loopdt.export(policy, tmp_path / "model", "huggingface")
    model, report = transformers.DecisionTransformerModel.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(report.values())
    target = policy.info.target_return
    steps = episode(policy, 0, target)[:20]
    states, rewards, actions = (torch.tensor(np.array(each)) for each in zip(*steps, strict=True))
    returns = (target + rewards[0] - rewards.cumsum(0))[:, None].float()
    inputs = torch.eye(2)[actions] if policy.discrete else actions
    again = loopdt.import_policy(tmp_path / "model").actor()
    for step, (state, reward, action) in enumerate(steps):
        seen = torch.arange(step + 1)[None, -TINY["context_length"] :]
        output = model(states[seen], inputs[seen], None, returns[seen], seen).action_preds[0, -1]
        space = policy.action_space
        theirs = output.argmax() if policy.discrete else output.numpy().clip(space.low, space.high)
        np.testing.assert_allclose(theirs, action, atol=1e-4)
        np.testing.assert_allclose(again.act(state, reward), action, atol=1e-4)


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        ("CartPole-v1", LOOPED, "adds its input again"),
        ("CartPole-v1", LOOPED | {"input_injection": False, "loop_norm": True}, "norm between"),
        ("Throttle-v0", {"squash_actions": True}, "rescales its actions"),
        ("FrozenLake-v1", {}, "discrete observations"),
    ],
)
def test_a_model_that_hugging_face_cannot_hold_is_refused(tmp_path, env, settings, cause):
    with pytest.raises(InputError, match=f"{cause}.*ONNX"):
        loopdt.export(trained(env, **settings), tmp_path / "model", "huggingface")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["onnx", "huggingface"])
def test_an_export_overwrites_nothing(cli, untrained, kind):
    untrained.save("policy")
    before = contents(Path())
    assert "already exists" in cli("export", "policy", "--format", kind, "--out", "policy").err
    assert contents(Path()) == before
