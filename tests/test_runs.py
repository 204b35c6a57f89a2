import json

import numpy as np
import pytest
import torch
from helpers import TINY, contents, metrics_of, noise, same_weights, table

import loopdt
from loopdt import Episodes, InputError, LoopdtWarning
from loopdt.runs.recipes import configure
from loopdt.runs.train import Run


@pytest.mark.parametrize(
    ("blocks", "loops", "parameters"), [(1, 1, 204_932), (1, 4, 204_932), (4, 1, 799_748)]
)
def test_looped_study_has_the_write_ups_sizes(random_play, blocks, loops, parameters):
    settings = {"blocks": blocks, "loops": loops}
    run = Run.prepare(random_play, preset="looped-study", settings=settings)
    assert run.policy.parameter_count == parameters
    assert run.description["split"]["validation"]["episodes"] == 600
    assert run.config.training.steps == 60 * 43  # epochs, of 5,400 episodes in batches of 128
    assert run.learner.sampler.sample(0).observations.shape == (128, 27, 7)


@pytest.mark.parametrize(
    ("lengths", "rows"), [([50] * 99, 1), ([50] * 100, 50), ([50] * 60 + [7] * 60, 7)]
)
def test_the_default_recipe_embeds_the_timesteps_that_100_episodes_reach(lengths, rows):
    assert Run.prepare(noise(lengths)).config.model.max_timesteps == rows


@pytest.mark.parametrize(
    ("longest", "settings", "expected"),
    [
        (100, {}, (False, 5, 1)),
        (995, {}, (True, 10, 100)),
        (995, {"loops": 9}, (True, 10, 100)),
        (995, {"blocks": 5, "loops": 2}, (False, 10, 100)),
        (995, {"context_length": 50}, (False, 10, 100)),
        (995, {"max_timesteps": 1000}, (True, 1000, 1)),
    ],
)
def test_long_episodes_get_local_attention_and_coarse_time(longest, settings, expected):
    model = configure(noise([5] * 99 + [longest]), None, settings).model
    assert (model.local_attention, model.max_timesteps, model.timestep_stride) == expected


def test_only_a_large_log_of_long_episodes_is_tilted_by_return():
    def level(length, count, **settings):
        return configure(noise([length] * count), None, settings).data.balance_level

    assert level(1000, 100) == 0.5
    assert level(1000, 99) is level(100, 1000) is level(1000, 100, balance_returns=False) is None


def test_more_data_gets_more_training_steps():
    sizes = 300, 10_400, 100_000, 2_000_000
    steps = [configure(noise([size]), None, {}).training.steps for size in sizes]
    assert steps == [1500, 1500, 4500, 20_000]


def test_the_default_recipe_fits_blocks_to_loops_and_the_warm_up_to_the_steps():
    stacked = Run.prepare(noise()).config
    looped = Run.prepare(noise(), settings={"loops": 4, "steps": 50}).config
    assert (stacked.model.blocks, stacked.training.warmup_steps) == (3, 100)
    assert (looped.model.blocks, looped.training.warmup_steps) == (1, 5)


@pytest.mark.parametrize(
    ("wins", "losses", "action", "settings", "expected"),
    [
        (9, 91, 1, {}, (500, 50, 0.5)),
        (40, 460, 1, {}, (500, 50, 0.3)),
        (9, 91, 1, {"steps": 2000}, (2000, 100, 0.5)),
        (9, 91, 1, {"balance_returns": False}, (1500, 100, 0.1)),
        (9, 91, 1.0, {}, (1500, 100, 0.1)),
        (11, 89, 1, {}, (1500, 100, 0.1)),
        (200, 3000, 1, {}, (8000, 100, 0.1)),
    ],
    ids=["handful", "scarce", "steps-given", "unbalanced", "continuous", "common", "rare-but-many"],
)
def test_the_default_recipe_holds_back_on_scarce_successes(
    wins, losses, action, settings, expected
):
    rewards = np.repeat([1.0, 0.0], [100 * wins, 100 * losses])
    actions = action * (np.arange(len(rewards)) % 2)
    episodes = Episodes.from_arrays(np.zeros((len(rewards), 1)), actions, rewards, step_limit=100)
    config = Run.prepare(episodes, settings=settings).config
    assert (config.training.steps, config.training.warmup_steps, config.model.dropout) == expected


def test_paper_gym_scales_as_the_paper_does():
    episodes = noise([30, 40, 50])
    run = Run.prepare(episodes, preset="paper-gym", settings={"device": "cpu"})
    raw = run.learner.sampler.sample(0)
    scaled, states = run.policy.scaling(raw), episodes.observations
    expected = (raw.observations.numpy() - states.mean(0)) / (states.std(0) + 1e-6)
    np.testing.assert_allclose(scaled.observations, expected, atol=1e-5)
    torch.testing.assert_close(scaled.returns_to_go, raw.returns_to_go / 1000)
    assert raw.mask.shape == (64, 20)
    assert run.learner.update(0)["learning_rate"] == pytest.approx(1e-4 / 10_000)


@pytest.mark.parametrize("steps", [1, 3])
def test_the_steps_asked_for_are_the_steps_run(small_play, steps):
    seen = []
    settings = {"preset": "looped-study", "width": 8, "batch_size": 4, "rollouts": 0}
    policy = loopdt.train(small_play, **settings, steps=steps, on_step=lambda n, _: seen.append(n))
    assert seen == list(range(1, steps + 1))
    assert policy.info.steps_trained == steps


def test_the_seed_alone_decides_the_weights(small_play, untrained):
    torch.manual_seed(123)
    state = torch.get_rng_state()
    watched = TINY | {"rollouts": 4, "checkpoint_every": 1, "log_every": 1}
    assert same_weights(loopdt.train(small_play, **watched), untrained)
    assert not same_weights(loopdt.train(small_play, **TINY, seed=1), untrained)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_run_records_its_settings_data_versions_and_metrics(tmp_path, small_play):
    loopdt.train(small_play, tmp_path, **TINY | {"rollouts": 2, "log_every": 1})
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["settings"]["width"] == 16
    assert record["data"]["fingerprint"] == small_play.fingerprint
    assert record["split"]["validation"] == {"episodes": 10, "steps": 270, "successes": 2}
    assert torch.__version__.startswith(record["sessions"][0]["versions"]["torch"])

    def steps_with(name):
        return [line["step"] for line in metrics_of(tmp_path) if name in line]

    assert steps_with("loss") == [1, 2, 3, 4]
    assert steps_with("validation_accuracy") == steps_with("rollout_success_rate") == [2, 4]


def test_held_out_metrics_need_no_environment(tmp_path):
    loopdt.train(noise([4] * 30), tmp_path, **TINY | {"rollouts": 2})
    assert metrics_of(tmp_path)[-1]["validation_loss"] > 0


def test_a_config_file_overrides_the_preset_and_arguments_override_both(tmp_path):
    path = tmp_path / "config.toml"
    path.write_bytes(b"\xef\xbb\xbf# saved on Windows\r\nwidth = 8\r\nblocks = 5\r\n")
    run = Run.prepare(noise(), preset="paper-gym", config_file=path, settings={"blocks": 2})
    model = run.config.model
    assert (model.activation, model.width, model.blocks) == ("relu", 8, 2)


def test_the_environment_decides_the_action_space_and_unmarked_time_outs():
    arrays = table([450]) | {"actions": np.resize([0, 1], 450), "timeouts": None}
    with pytest.warns(LoopdtWarning, match="cut at the 200 steps"):
        run = Run.prepare(Episodes.from_arrays(**arrays), env="Pendulum-v1")
    assert not run.policy.discrete
    assert run.description["data"]["episodes"] == 3
    assert Run.prepare(Episodes.from_arrays(**arrays), env="Recall-v0").policy.action_space.n == 3


def test_other_settings_or_data_are_refused_by_name_and_change_nothing(tmp_path):
    loopdt.train(noise(), tmp_path, **TINY)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="loops was 1 and is now 2"):
        loopdt.train(noise(), tmp_path, **TINY, loops=2)
    with pytest.raises(InputError, match="other settings: data was"):
        loopdt.train(noise(seed=1), tmp_path, **TINY)
    loopdt.train(noise(), tmp_path, **TINY, on_step=lambda *_: pytest.fail("it was complete"))
    assert contents(tmp_path) == before


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not a run"):
        loopdt.train(noise(), tmp_path, **TINY)
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"mine"}


def test_two_trainers_cannot_share_a_run(tmp_path):
    with pytest.raises(InputError, match="Another process"):
        loopdt.train(
            noise(), tmp_path, **TINY, on_step=lambda *_: loopdt.train(noise(), tmp_path, **TINY)
        )


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    loopdt.train(noise(), tmp_path, **TINY, log_every=1, track=["tensorboard"])
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    expected = {line["step"]: line["loss"] for line in metrics_of(tmp_path)}
    assert {each.step: each.value for each in scalars} == pytest.approx(expected)


def test_wandb_gets_the_metrics(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    loopdt.train(noise(), tmp_path / "run", **TINY, track=["wandb"])
    wandb.teardown()
    (log,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert repr(metrics_of(tmp_path / "run")[-1]["loss"]).encode() in log.read_bytes()
