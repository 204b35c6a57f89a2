"""Training with varied depth, and depth chosen while acting."""

from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch
from helpers import KEY_CHAIN, TINY, noise, same_weights

import loopdt
from loopdt.models.halting import has_settled, settle
from loopdt.runs.train import Run


def network_and_window(discrete=True, **config):
    torch.manual_seed(0)
    config = loopdt.ModelConfig(blocks=1, width=16, dropout=0, **config)
    network = loopdt.DecisionTransformer(config, 3, 4, discrete=discrete)
    actions = torch.randint(4, (40, 5)) if discrete else torch.randn(40, 5, 4)
    return network, (
        torch.randn(40, 5),
        torch.randn(40, 5, 3),
        actions,
        torch.arange(5).expand(40, 5),
    )


def gradients(network, outputs):
    network.zero_grad()
    outputs.square().sum().backward()
    return {name: each.grad for name, each in network.named_parameters() if each.requires_grad}


def test_truncated_gradients_treat_the_earlier_loops_as_constants():
    network, window = network_and_window(loops=5, loop_norm=True)
    truncated = gradients(network, network(*window, gradient_loops=2))
    embedded, hidden = network.embed(*window), None
    for loop in range(5):
        with torch.set_grad_enabled(loop >= 3):
            hidden = network.loop(hidden, embedded)
    torch.testing.assert_close(truncated, gradients(network, network.read(hidden[:, 1::3])))
    whole = gradients(network, network(*window))
    assert not torch.allclose(truncated["embed_state.weight"], whole["embed_state.weight"])


def test_the_norm_between_loops_keeps_hidden_states_from_growing():
    sizes = {}
    for loop_norm in (False, True):
        network, window = network_and_window(loop_norm=loop_norm)
        embedded, hidden = network.embed(*window), None
        for _ in range(50):
            hidden = network.loop(hidden, embedded)
        sizes[loop_norm] = hidden.std()
    assert sizes[True] < 3 < 30 < sizes[False]


def test_each_step_draws_its_loops_from_the_whole_range():
    settings = TINY | {"loops": 4, "min_loops": 2, "steps": 90, "return_head": False}
    run = Run.prepare(noise(), settings=settings)
    calls, counts = [], Counter()
    run.policy.network.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    for step in range(90):
        run.learner.update(step)
        counts[len(calls)] += 1
        calls.clear()
    assert counts.keys() == {2, 3, 4}
    assert min(counts.values()) > 15


@pytest.mark.parametrize("stop", [1, 5])
def test_a_run_with_random_loops_resumes_exactly(tmp_path, stop):
    # This seed's first step has one loop, so the first checkpoint has no moments for the norm.
    settings = TINY | {"loops": 3, "min_loops": 1, "gradient_loops": 2, "loop_norm": True}
    settings |= {"steps": 10, "checkpoint_every": 1, "seed": 2}

    def interrupt(step, metrics):
        if step == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loopdt.train(noise(), tmp_path, on_step=interrupt, **settings)
    resumed = loopdt.train(noise(), tmp_path, **settings)
    assert same_weights(resumed, loopdt.train(noise(), **settings))


@pytest.mark.parametrize("discrete", [True, False])
@torch.inference_mode()
def test_each_window_stops_at_its_first_loop_that_changes_nothing(discrete):
    network, window = network_and_window(discrete, loops=9)
    every = network(*window, output="every-loop")[:, :, -1]
    changes = (every.softmax(-1) if discrete else every).diff(dim=0).abs().amax(-1)
    ranked = every[1:].softmax(-1).sort().values
    still = changes < (0.03 * (ranked[..., -1] - ranked[..., -2]) if discrete else 0.01)
    expected = [next((i + 2 for i, stop in enumerate(each) if stop), 9) for each in still.T]
    outputs, loops = settle(network, network.embed(*window), 9)
    assert loops.tolist() == expected
    assert len(set(expected)) > 2
    torch.testing.assert_close(outputs, every[loops - 1, torch.arange(40)])


def test_every_choice_must_have_a_clear_lead_to_settle():
    sure, unsure = torch.tensor([[3.0, 0]]), torch.tensor([[0.01, 0]])
    nudge, only = torch.tensor([[0.02, 0]]), torch.zeros(1, 1)
    for parts, expected in ([sure, sure], True), ([sure, unsure], False):
        before, after = (
            torch.cat([only, *parts], 1),
            torch.cat([only, *(p + nudge for p in parts)], 1),
        )
        assert has_settled(before, after, [1, 2, 2]).item() == expected


def test_two_hops_need_a_second_loop_and_automatic_depth_spends_it_there():
    kwargs = {"max_hops": 2}
    episodes = loopdt.collect(KEY_CHAIN, episodes=40_000, success_rate=0.5, env_kwargs=kwargs)
    policy = loopdt.train(episodes, preset="key-chain", loops=3, steps=1200, rollouts=0)
    shallow, fixed, auto = (
        loopdt.evaluate(policy, episodes=400, loops=loops).results[0] for loops in (1, 3, "auto")
    )
    assert shallow.breakdown["hops"][2].success_rate < 0.7
    assert fixed.success_rate > 0.97
    assert auto.success_rate > fixed.success_rate - 0.01
    short, long = (loops_on_questions(policy, hops) for hops in (1, 2))
    assert short < long


def loops_on_questions(policy, hops):
    env = gymnasium.make(KEY_CHAIN, min_hops=hops, max_hops=hops)
    actor, total = policy.actor(loops="auto"), 0
    for seed in range(30):
        actor.reset()
        observation, reward, used = env.reset(seed=seed)[0], 0, []
        for _ in range(3 * hops + 3):
            observation, reward, *_ = env.step(actor.act(observation, reward))
            used.append(actor.loops_used)
        total += used[-1] - used[-4]
    return total


def test_an_actor_counts_the_loops_that_evaluation_reports():
    policy = loopdt.train(loopdt.collect(KEY_CHAIN, episodes=100), **TINY, loops=2)
    depth = {"loops": "auto", "max_loops": 7}
    result = loopdt.evaluate(policy, episodes=40, **depth).results[0]
    env, actor, used = gymnasium.make(KEY_CHAIN), policy.actor(**depth), []
    for seed in result.seeds:
        actor.reset()
        observation, reward, over = env.reset(seed=seed)[0], 0, False
        while not over:
            observation, reward, over, _, _ = env.step(actor.act(observation, reward))
        used.append(actor.loops_used)
    assert 2 < result.loops_mean < 7
    assert np.sum(used) / result.steps == pytest.approx(result.loops_mean, abs=0.01)


def test_the_command_reports_the_loops_only_when_they_are_automatic(cli, small_play):
    loopdt.train(small_play, "run", **TINY, loops=3)
    automatic = cli("evaluate", "run", "--loops", "auto", "--json").json()
    assert (automatic["loops"], automatic["max_loops"]) == ("auto", 3)
    assert 2 <= automatic["results"][0]["loops_mean"] <= 3
    assert "loops_mean" not in cli("evaluate", "run", "--json").json()["results"][0]
    assert "loops a decision" in cli("evaluate", "run", "--loops", "auto").out
    for flags, cause in (["--loops", "many"], "auto"), (["--max-loops", "9"], "set loops to auto"):
        status, _, err = cli("evaluate", "run", *flags)
        assert status == 2
        assert cause in err
    with pytest.raises(loopdt.InputError, match="fixed depth"):
        loopdt.export("run", "policy.onnx", loops="auto")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"loops": 2, "min_loops": 3}, "must not exceed loops"),
        ({"loops": 3, "gradient_loops": 1, "input_injection": False}, "reach the embeddings"),
    ],
)
def test_settings_that_cannot_train_are_refused(settings, cause):
    with pytest.raises(loopdt.InputError, match=cause):
        loopdt.train(noise(), **TINY, **settings)
