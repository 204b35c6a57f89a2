"""What an environment that is read from a file may import, and how it combines with options."""

import importlib
import site
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest
from helpers import TINY, Throttle

import loopdt
from loopdt import InputError, LoopdtWarning
from loopdt.specs.environment import Environment

MODULE_NAMES = ("marker", "minigrid", "gymnasium_robotics", "Box2D")
REGISTER = "import gymnasium\ngymnasium.register('Registered-v0', 'helpers:Throttle')\n"


@pytest.fixture(autouse=True)
def working_directory(cli, tmp_path, monkeypatch):
    """A working directory that is on `sys.path`, as in IPython. `tmp_path` is outside it."""
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "outside"), "", *sys.path])
    for name in MODULE_NAMES:
        monkeypatch.delitem(sys.modules, name, raising=False)
    registered_names = set(gymnasium.registry)
    yield directory
    for name in MODULE_NAMES:
        sys.modules.pop(name, None)
    for name in gymnasium.registry.keys() - registered_names:
        if "ale_py" not in str(gymnasium.spec(name).entry_point):  # it stays imported
            del gymnasium.registry[name]


@pytest.fixture(scope="module")
def episodes():
    return loopdt.collect("Throttle-v0", episodes=4)


@pytest.fixture(scope="module")
def save_policy(episodes):
    policy = loopdt.train(episodes, **TINY)

    def save(*arguments):
        policy.info = replace(policy.info, environment=Environment(*arguments))
        Path("run").mkdir()
        policy.save(Path("run"))
        return "run"

    return save


def write_module(path, source=REGISTER):
    """Returns the file that the module creates when it is imported."""
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    marker = path.with_suffix(".imported")
    path.write_text(f"open({str(marker)!r}, 'w').close()\n{source}")
    importlib.invalidate_caches()
    return marker


def train_on(episodes, *arguments):
    return loopdt.train(replace(episodes, environment=Environment(*arguments)), **TINY)


@pytest.mark.parametrize(
    ("env_id", "path"),
    [
        ("marker:Throttle-v0", "marker.py"),
        ("marker:Throttle-v0", "../outside/marker.py"),
        ("marker.envs:Throttle-v0", "marker/__init__.py"),
        ("minigrid:Registered-v0", "minigrid.py"),
        ("minigrid.script:Registered-v0", "../outside/minigrid/__init__.py"),
        ("LunarLander-v3", "Box2D.py"),
        ("LunarLander", "Box2D.py"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*latest versioned environment")
def test_stored_id_imports_no_untrusted_module(cli, episodes, save_policy, env_id, path):
    marker, search_path = write_module(path), list(sys.path)
    with pytest.warns(LoopdtWarning, match="without rollouts"):
        train_on(episodes, env_id)
    run = save_policy(env_id)
    for arguments in ["evaluate"], ["evaluate", "--env-kwargs={}", "--video=a.gif"], ["probe"]:
        assert cli(*arguments, run).status == 2
    assert cli("collect", "Throttle-v0", "--policy", run, "--episodes=1", "--out=data").status == 0
    assert not marker.exists()
    assert sys.path == search_path


@pytest.mark.parametrize("entry", ["vendor", "../link"])
def test_allowed_package_below_the_working_directory_is_refused(save_policy, entry):
    marker = write_module("vendor/minigrid.py")
    Path("../link").symlink_to(Path("vendor").absolute())
    sys.path.insert(1, str(Path(entry).absolute()))
    with pytest.raises(InputError, match="in the working directory"):
        loopdt.evaluate(save_policy("minigrid:Registered-v0"))
    assert not marker.exists()


@pytest.mark.parametrize("env_id", ["gymnasium_robotics:Registered-v0", "Registered-v0"])
@pytest.mark.parametrize("directory", ["../outside", ".venv/site-packages"])
def test_installed_allowed_package_is_imported(save_policy, monkeypatch, env_id, directory):
    shadow = write_module("gymnasium_robotics.py")
    write_module(f"{directory}/gymnasium_robotics.py")
    site_packages = str(Path(".venv/site-packages").absolute())
    sys.path.insert(2, site_packages)
    monkeypatch.setattr(site, "getsitepackages", lambda: [site_packages])
    assert loopdt.evaluate(save_policy(env_id), episodes=1).results[0].steps == 4
    assert not shadow.exists()


@pytest.mark.parametrize("consent", ["passed", "imported", "registered"])
def test_module_that_the_user_chose_is_used(save_policy, consent):
    source = "from helpers import Throttle" if consent == "registered" else REGISTER
    write_module("marker.py", source)
    if consent == "imported":
        importlib.import_module("marker")
    elif consent == "registered":
        gymnasium.register("Registered-v0", "marker:Throttle")
    env_id = "marker:Registered-v0"
    env = env_id if consent == "passed" else None
    assert loopdt.evaluate(save_policy(env_id), env, episodes=1).results[0].steps == 4


@pytest.mark.parametrize(
    "kwargs",
    [
        {"env_id": "marker:Throttle-v0"},
        {"config": {"vehicles": ["marker.Vehicle"]}},
        {"plugin": "marker"},
        {"config": {"module": "marker"}},
        {"script": "./marker.py"},
        {"reward": "os:getcwd"},
    ],
)
def test_stored_kwargs_that_name_code_must_be_passed_again(save_policy, kwargs):
    received = []
    gymnasium.register("Loader-v0", lambda **kwargs: received.append(kwargs) or Throttle())
    write_module("marker.py")
    run = save_policy("Loader-v0", kwargs)
    for options in {}, {"env": "Loader-v0"}, {"env_kwargs": {"other": 1}}:
        with pytest.raises(InputError, match="names code"):
            loopdt.evaluate(run, **options)
    assert not received
    loopdt.evaluate(run, env_kwargs=kwargs, episodes=1)
    assert received[0] == kwargs


def test_stored_kwargs_that_only_resemble_code_are_used(save_policy):
    gymnasium.register("Loader-v0", lambda **kwargs: Throttle())
    kwargs = {"mode": "random", "xml_file": "walker2d.xml", "device": "cuda:0", "class": "a cat"}
    assert loopdt.evaluate(save_policy("Loader-v0", kwargs), episodes=1).results[0].steps == 4


@pytest.mark.parametrize("error", [AssertionError(), KeyError("joint"), RuntimeError("no GPU")])
def test_error_in_a_stored_environment_only_disables_rollouts(episodes, error):
    def make_env():
        raise error

    gymnasium.register("Failing-v0", make_env)
    with pytest.warns(LoopdtWarning, match=f"without rollouts.*{type(error).__name__}"):
        policy = train_on(episodes, "Failing-v0")
    with pytest.raises(InputError, match="Cannot make the environment Failing-v0"):
        loopdt.evaluate(policy)


@pytest.mark.parametrize("env", [None, "Pendulum-v1", "gymnasium:Pendulum-v1"])
def test_env_kwargs_are_merged_over_the_stored_ones(env):
    data = loopdt.collect("Pendulum-v1", episodes=2, env_kwargs={"g": 3.0, "max_episode_steps": 9})
    policy = loopdt.train(data, env=env, env_kwargs={"max_episode_steps": 12}, **TINY)
    assert policy.info.environment.kwargs == {"g": 3.0, "max_episode_steps": 12}

    def compute_returns(**env_kwargs):
        return loopdt.evaluate(policy, env, episodes=2, env_kwargs=env_kwargs).results[0].returns

    assert compute_returns(max_episode_steps=5) == compute_returns(max_episode_steps=5, g=3.0)
    assert compute_returns(max_episode_steps=5) != compute_returns(max_episode_steps=5, g=10.0)


def test_another_environment_gets_no_stored_kwargs(save_policy):
    gymnasium.register("Other-v0", Throttle)
    run = save_policy("Throttle-v0", {"length": 2})
    assert loopdt.evaluate(run, "Other-v0", episodes=1).results[0].steps == 4
