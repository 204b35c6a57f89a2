"""Checks loopdt on a GPU against the CPU, then times it beside Hugging Face's model.

Exits with 1 if a check fails. The argument `cpu` tries the script itself without a GPU.
"""

import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import torch
from race import Side, measure, race
from sides.logs import noise, save_steps
from speed_rows import DEFAULT, GYM, gym

import loopdt
from loopdt.runs.train import Run
from loopdt.training.hardware import choose_device

KEY_TO_DOOR = "loopdt/KeyToDoor-3x3-v0"


def largest_difference(first, second):
    pairs = zip(first, second, strict=True)
    return max((one.cpu() - other.cpu()).abs().max().item() for one, other in pairs)


def outputs_match_the_cpus(device):
    outputs = {}
    for place in ("cpu", device):
        outputs[place] = []
        for settings in ({"heads": 1}, {"heads": 4, "loops": 3}):
            run = Run.prepare(noise(10_000), settings={"device": place, **settings})
            batch = run.policy.scaling(run.learner.sampler.sample(0).to(place))
            outputs[place].append(run.policy.network(*batch[:4]))
    difference = largest_difference(outputs["cpu"], outputs[device])
    return difference < 1e-4, f"largest difference {difference:.1e}"


def pixels_match_the_cpus(device):
    """Convolutions on a GPU round to TF32 by default, and so are held to less."""
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(200, 84, 84), dtype=np.uint8)
    actions, rewards = random.integers(4, size=200), random.random(200)
    episodes = loopdt.Episodes.from_arrays(frames, actions, rewards, step_limit=20)
    outputs = []
    for place in ("cpu", device):
        run = Run.prepare(episodes, settings={"device": place})
        outputs.append(run.policy.network(*run.policy.inputs(run.learner.sampler.sample(0))[:4]))
        run.learner.update(0)
        actor = run.policy.actor()
        played = [actor.act(frame) for frame in frames[:20]]
    difference = largest_difference(*outputs)
    return difference < 1e-2, f"largest difference {difference:.1e}, then {len(played)} decisions"


def learns_in_each_precision(device):
    episodes, solved = loopdt.collect(KEY_TO_DOOR, episodes=6000), []
    for precision in ("float32", "bfloat16"):
        with tempfile.TemporaryDirectory() as out:
            settings = {"loops": 2, "steps": 400, "context_length": 5, "precision": precision}
            policy = loopdt.train(episodes, out, device=device, **settings)
            for each in (policy, loopdt.Policy.load(out)):
                solved.append(round(64 * loopdt.evaluate(each).results[0].success_rate))
    return solved == [64] * 4, f"layouts solved, on the device and reloaded on the CPU: {solved}"


def graphs_match_eager_calls(device):
    """With dropout on, since a graph must draw the same masks."""
    episodes, fast = noise(10_000), {"cuda_graphs": True, "data_on_device": True}
    settings = {"device": device, "steps": 30, "loops": 3, "min_loops": 2, "loop_loss": "rising"}
    eager, replayed = (loopdt.train(episodes, **settings | each) for each in ({}, fast))
    actors = [eager.actor(cuda_graphs=each) for each in (False, True)]
    actions = [[actor.act(each) for each in episodes.observations[:30]] for actor in actors]
    weights = largest_difference(eager.parameters(), replayed.parameters())
    acting = np.abs(np.subtract(*actions)).max()
    return max(weights, acting) < 1e-3, f"weights differ by {weights:.1e}, actions by {acting:.1e}"


def graphs_resume_bit_for_bit(device):
    return resumes_bit_for_bit(device, cuda_graphs=True, data_on_device=True)


def two_processes_match_one(device):
    """It takes the first two GPUs."""
    settings = {"steps": 30, "dropout": 0, "precision": "float32", "device": device}
    with tempfile.TemporaryDirectory() as folder:
        noise(10_000).save(data := f"{folder}/data")
        launch = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
        flags = (f"--{name}={value}" for name, value in settings.items())
        measure([*launch, "-m", "loopdt", "train", data, f"--out={folder}/run", *flags])
        policies = loopdt.Policy.load(f"{folder}/run"), loopdt.train(data, **settings)
    difference = largest_difference(*(each.parameters() for each in policies))
    return difference < 1e-3, f"largest difference {difference:.1e}"


def resumes_bit_for_bit(device, **more):
    def interrupt(step, _):
        if step == 25:
            raise KeyboardInterrupt

    differences = []
    for episodes in (noise(10_000), loopdt.collect(KEY_TO_DOOR)):
        settings = {"device": device, "steps": 50, "checkpoint_every": 20, "loops": 2} | more
        unbroken = loopdt.train(episodes, **settings)
        with tempfile.TemporaryDirectory() as out:
            with suppress(KeyboardInterrupt):
                loopdt.train(episodes, out, on_step=interrupt, **settings)
            resumed = loopdt.train(episodes, out, **settings)
        differences.append(largest_difference(unbroken.parameters(), resumed.parameters()))
    return not any(differences), f"largest differences {differences}"


def time_work(device):
    """Each call reads its result back, which waits for the device."""
    paths = {"eager": {}}
    if device != "cpu":
        paths["data on the device"] = {"data_on_device": True}
        paths["with graphs too"] = {"data_on_device": True, "cuda_graphs": True}
    with tempfile.TemporaryDirectory() as folder, Side("own") as own, Side("hugging_face") as peer:
        save_steps(noise(100_000), data := f"{folder}/data.npz")
        runners, work = {}, {"data": data, "device": device}
        for precision in ("float32", "bfloat16"):
            for name, settings in paths.items():
                step = own.work("training", **work, **gym(), precision=precision, **settings)
                runners[f"paper-gym step in {precision}, {name}"] = step
            if find_spec("transformers"):
                step = peer.work("training", **work, sizes=GYM, bfloat16=precision == "bfloat16")
                runners[f"paper-gym step in {precision}, Hugging Face"] = step
        for graphs in {False, device != "cpu"}:
            acting = {"env": "Pendulum-v1", "device": device, "cuda_graphs": graphs}
            runners[f"one decision, graphs {graphs}"] = own.work("decision", **DEFAULT, **acting)
        for name, seconds in race(runners, *(1, 1) if device == "cpu" else (10, 20)).items():
            print(f"{name}: {1000 * seconds:.2f} ms")


def main(device="cuda"):
    chosen = choose_device(device)
    print(torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else "CPU", torch.__version__)
    checks = {
        outputs_match_the_cpus: True,
        pixels_match_the_cpus: True,
        learns_in_each_precision: True,
        resumes_bit_for_bit: True,
        two_processes_match_one: device == "cpu" or torch.cuda.device_count() > 1,
        graphs_match_eager_calls: device != "cpu",
        graphs_resume_bit_for_bit: device != "cpu",
    }
    failed = False
    for check, possible in checks.items():
        passed, figures = check(device) if possible else (True, "it needs more GPUs")
        verdict = "not run" if not possible else "ok" if passed else "FAILED"
        print(f"{verdict} {check.__name__}: {figures}", flush=True)
        failed |= not passed
    time_work(device)
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
