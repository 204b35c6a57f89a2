"""loopdt through its Python API, and the floor that matrix products set."""

import json
import os
from functools import partial
from itertools import count

import numpy as np
import torch
from sides.serving import serve

import loopdt


def learner_for(data, preset=None, sizes=None, method="dt", precision="auto", device="cpu", **more):
    from loopdt.baselines.config import OWN_SETTINGS
    from loopdt.baselines.online import sac_learner
    from loopdt.runs.train import Run

    episodes = loopdt.load_episodes(data)
    if method == "sac":
        return sac_learner(episodes, 0, precision)
    settings = {"method": method, "precision": precision, "device": device, **more}
    if "cloning_steps" in OWN_SETTINGS.get(method, ()):
        settings["cloning_steps"] = 0
    run = Run.prepare(episodes, preset=preset, settings=settings | given(preset, sizes))
    assert (sizes or {}).items() <= run.config.settings().items()
    return run.learner


def given(preset, sizes):
    """The default recipe takes local attention only if it is left to choose its context."""
    return sizes if preset else {}


def training(**options):
    learner, steps = learner_for(**options), count()
    return lambda: learner.update(next(steps))


def operations(of, **options):
    """The floating-point operations in the products and convolutions of one call of a work."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.flop_counter import flop_registry

    class Counter(TorchDispatchMode):  # torch's own cannot follow `guided`'s inner gradient
        total = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if formula := flop_registry.get(function.overloadpacket):
                result = function(*args, **kwargs)
                self.total += formula(*args, **kwargs, out_val=result)
                return result
            with self:
                result = function.decompose(*args, **kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result

    call = globals()[of](**options)
    with Counter() as counter:
        call()
    return lambda: counter.total


def product(size, precision):
    from loopdt.models.kernels import fast_products

    square = torch.randn(size, size).to(getattr(torch, precision))
    return fast_products()(lambda: len(square @ square))


def whole_training(data, out, steps):
    return lambda: loopdt.train(data, out, preset="paper-gym", steps=steps).parameter_count


def policy_for(env, preset, sizes):
    """Speed does not depend on the weights, in tasks whose episodes all last as long."""
    episodes = loopdt.collect(env, episodes=2)
    settings = {"steps": 1, "rollouts": 0, "device": "cpu"} | given(preset, sizes)
    policy = loopdt.train(episodes, preset=preset, **settings | {"batch_size": 2})
    assert policy.network.config.context_length == sizes["context_length"]
    return policy


def saving(path, **options):
    return partial(policy_for(**options).save, path)


def evaluation(env, rules, episodes, preset=None, sizes=None, path=None):
    policy = path or policy_for(env, preset, sizes)
    return lambda: loopdt.evaluate(policy, episodes=episodes, env_kwargs=rules).results[0].steps


def decision(env, sizes, preset=None, onnx=None, device="cpu", cuda_graphs=False):
    policy = policy_for(env, preset, sizes).to(device)
    observation = np.zeros(policy.observation_shape, np.float32)
    act = partial(policy.actor(cuda_graphs=cuda_graphs).act, observation)
    if onnx:
        loopdt.export(policy, onnx)
        act = deployed(onnx, observation)
    for _ in range(sizes["context_length"]):
        act()
    return lambda: act().tolist()


def deployed(path, observation):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    size = json.loads(session.get_modelmeta().custom_metadata_map["loopdt"])["memory_size"]
    zero = np.zeros(1, np.float32)
    inputs = {"observation": observation[None], "reward": zero, "target_return": zero}
    inputs["memory"] = np.zeros((1, size), np.float32)

    def act():
        action, inputs["memory"] = session.run(["action", "next_memory"], inputs)
        return action[0]

    return act


def collection(env, steps):
    return lambda: loopdt.collect(env, steps=steps).steps


def reading(path):
    return lambda: loopdt.load_episodes(path).steps


def version():
    from loopdt.models.kernels import has_bfloat16

    name = torch.cpu.get_capabilities()["cpu_name"]
    cpu = f"{name} {'with' if has_bfloat16() else 'without'} bfloat16"
    return lambda: f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"


if __name__ == "__main__":
    works = training, whole_training, saving, evaluation, decision, collection, reading
    serve(*works, operations, product, version)
