import numpy as np
import onnxruntime
import pytest
from helpers import metrics_of, noise, same_weights, table

import loopdt
from loopdt import InputError, LoopdtWarning
from loopdt.baselines.config import OWN_SETTINGS
from loopdt.policy.info import TRANSFORMER_METHODS
from loopdt.runs.train import Run

BASELINES = [name for name in OWN_SETTINGS if name not in TRANSFORMER_METHODS]
DISCRETE = ["bc", "percent-bc", "rvs", "cql"]
SMALL = {"hidden_width": 32, "batch_size": 64, "rollouts": 0}
BEST = sum(1 - 0.5**step - 0.1 for step in range(6))


def learned(method, **kwargs):
    episodes = loopdt.collect("Climb-v0", episodes=400, env_kwargs=kwargs)
    quick = {"critic_learning_rate": 3e-3} if "discount" in OWN_SETTINGS[method] else {}
    quick |= {"target_rate": 0.05} if "target_rate" in OWN_SETTINGS[method] else {}
    steps = 1100 if method == "awr" else 400
    policy = loopdt.train(
        episodes, method=method, steps=steps, learning_rate=3e-3, **SMALL, **quick
    )
    return loopdt.evaluate(policy, episodes=20).results[0].return_mean


@pytest.mark.parametrize("method", BASELINES[1:])
def test_each_method_does_far_better_than_the_random_play_it_learns_from(method):
    assert learned(method) > 0.3 * BEST


@pytest.mark.parametrize("method", DISCRETE[1:])
def test_with_discrete_actions_too(method):
    assert learned(method, discrete=True) > 0.7 * BEST


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_the_unit_of_reward_does_not_matter(unit):
    assert learned("iql", unit=unit) / unit == pytest.approx(learned("iql"), rel=0.05)


def test_cloning_copies_an_expert():
    arrays = {"observations": np.linspace(-1, 1, 600)[:, None], "rewards": np.zeros(600)}
    actions = 20 + 5 * np.sin(3 * arrays["observations"])
    episodes = loopdt.Episodes.from_arrays(**arrays, actions=actions, step_limit=6)
    actor = loopdt.train(episodes, method="bc", steps=400, learning_rate=1e-2, **SMALL).actor()
    for place in (-0.8, 0.1, 0.5):
        assert actor.act([place])[0] == pytest.approx(20 + 5 * np.sin(3 * place), abs=0.5)


def test_with_a_sparse_reward_percent_bc_keeps_the_successes(random_play):
    settings = {"method": "percent-bc", "validation_fraction": 0}
    kept = np.unique(Run.prepare(random_play, settings=settings).learner.method.data.owners)
    assert kept.tolist() == np.flatnonzero(random_play.successes).tolist()


@pytest.mark.parametrize(("weight_of_the_start", "share"), [(0, 0.1), (100, 0.25)])
def test_percent_bc_keeps_more_when_its_best_episodes_only_started_well(weight_of_the_start, share):
    arrays = table([5] * 400)
    arrays["rewards"][::5] -= weight_of_the_start * abs(arrays["observations"][::5, 0])
    run = Run.prepare(loopdt.Episodes.from_arrays(**arrays), settings={"method": "percent-bc"})
    assert run.config.method.top_fraction == share


@pytest.mark.parametrize(("steps", "rates"), [(15_000, (1e-3, 0.02)), (1_000_000, (3e-4, 0.005))])
def test_only_a_short_run_hurries_its_critic(steps, rates):
    config = Run.prepare(noise(), settings={"method": "cql", "steps": steps}).config.method
    assert (config.critic_learning_rate, config.target_rate) == rates


def test_percent_bc_does_not_take_a_cut_episode_for_the_best():
    costs = np.repeat([-3.0, -1, -2, -5], [10, 10, 10, 1])
    arrays = table([10, 10, 10, 1]) | {"rewards": costs, "terminals": np.arange(31) % 10 == 9}
    run = Run.prepare(loopdt.Episodes.from_arrays(**arrays), settings={"method": "percent-bc"})
    assert set(run.learner.method.data.owners) == {1}


@pytest.mark.parametrize(
    ("method", "discrete"), [*((each, False) for each in BASELINES), ("cql", True)]
)
def test_a_resumed_run_equals_an_unbroken_one(method, discrete, tmp_path):
    def stop(step, metrics):
        if step == 5:
            raise KeyboardInterrupt

    episodes = noise([7] * 12, discrete)
    settings = {"method": method, "steps": 10, "checkpoint_every": 4, "log_every": 2, **SMALL}
    whole = loopdt.train(episodes, tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        loopdt.train(episodes, tmp_path / "broken", on_step=stop, **settings)
    loopdt.train(episodes, tmp_path / "broken", **settings)
    assert same_weights(whole, loopdt.Policy.load(tmp_path / "broken"))
    assert metrics_of(tmp_path / "whole") == metrics_of(tmp_path / "broken")


@pytest.mark.parametrize("method", BASELINES)
def test_every_parameter_gets_a_gradient_in_bfloat16(method):
    settings = {"method": method, "precision": "bfloat16", "steps": 2, **SMALL}
    learner = Run.prepare(noise(), settings=settings).learner
    learner.update(0)
    assert learner.optimizer.moments.keys() == learner.parameters.keys()


@pytest.mark.parametrize(("method", "discrete"), [("rvs", False), ("iql", False), ("cql", True)])
def test_an_exported_baseline_acts_as_its_policy(method, discrete, tmp_path):
    episodes = noise([7] * 4, discrete)
    policy = loopdt.train(episodes, method=method, steps=3, **SMALL)
    loopdt.export(policy, tmp_path / "policy.onnx")
    session, actor = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), policy.actor()
    memory = np.zeros((1, session.get_inputs()[3].shape[1]), np.float32)
    given = {"reward": np.float32([0.5]), "target_return": np.float32([policy.info.target_return])}
    for observation in episodes.observations[:12]:
        inputs = {**given, "observation": observation[None], "memory": memory}
        action, memory = session.run(["action", "next_memory"], inputs)
        np.testing.assert_allclose(action[0], actor.act(observation, 0.5), atol=1e-5)


def test_the_command_line_trains_evaluates_and_reports_a_baseline(cli):
    cli("collect", "Pendulum-v1", "--episodes", 3, "--out", "data")
    trained = cli("train", "data", "--method", "iql", "--steps", 3, "--out", "run", "--json").json()
    assert trained["settings"]["expectile"] == 0.7
    assert not {"blocks", "penalty_weight"} & trained["settings"].keys()
    assert "iql: return" in cli("evaluate", "run", "--episodes", 2).out
    assert cli("evaluate", "run", "--episodes", 2, "--json").json()["method"] == "iql"
    assert cli("report", "run").status == 0
    other = cli("train", "data", "--method", "cql", "--steps", 3, "--out", "run")
    assert "method was iql and is now cql." in other.err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "bc", "loops": 2}, "bc has no use for loops"),
        ({"method": "iql", "penalty_weight": 2}, "iql has no use for penalty_weight"),
        ({"expectile": 0.9}, "dt has no use for expectile"),
        ({"method": "cql", "preset": "paper-gym"}, "for transformers"),
        ({"method": "bear"}, "bear needs continuous actions.*dt, guided, bc, percent-bc, rvs, cql"),
        ({"method": "td3"}, "method: input should be 'dt'"),
    ],
)
def test_what_a_method_cannot_do_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        loopdt.train(noise(discrete=True), **settings)


def test_what_only_a_transformer_can_do_is_refused(small_play, tmp_path):
    policy = loopdt.train(small_play, method="bc", steps=2, **SMALL)
    for attempt in (
        lambda: loopdt.evaluate(policy, loops="auto"),
        lambda: loopdt.probe(policy),
        lambda: loopdt.export(policy, tmp_path / "model", "huggingface"),
        lambda: loopdt.train(small_play, init=policy),
    ):
        with pytest.raises(InputError, match=r"needs a transformer.* trained by bc"):
            attempt()
    with pytest.raises(InputError, match="no target to sweep"):
        loopdt.evaluate(policy, sweep=True)
    with pytest.warns(LoopdtWarning, match="same for every target"):
        policy.actor(1)
