"""Decides which modules an environment's id and keyword arguments may import.

Importing a module runs it, and datasets, runs and policies come from other people. A module named
in a file is therefore used only if this process has already imported it, or if it is one of
`ENVIRONMENT_PACKAGES` and resolves outside the working directory. `Task` applies that rule to every
id. A module that the user names passes it, because `import_user_module` imports it first.
"""

import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from pydantic import JsonValue

from loopdt.specs.environment import BUILT_IN_PACKAGES, find_env_spec, get_package, split_env_id
from loopdt.specs.errors import InputError

ENVIRONMENT_PACKAGES = ("ale_py", "gymnasium_robotics", "minigrid")
"""Each registers its environments on import. Submodules are excluded: some are scripts."""

# `package.module`, `package.module.Class`, `module:attribute` or `module:Id`, but not `cuda:0`.
_QUALIFIED_NAME = re.compile(r"[\w-]+[.:](?!\d+$)\S+")
_CODE_PARAMETER = re.compile(
    r"callable|class|cls|entry_?point|factory|fn|func|import|module|package|plugin|wrapper"
)
_CODE_SUFFIXES = (".dll", ".dylib", ".pickle", ".pkl", ".py", ".pyc", ".pyd", ".so")


def import_user_module(env_id: str) -> None:
    """Imports the module of a `module:Id` that the user passed, and not a file."""
    module, _ = split_env_id(env_id)
    if module:
        import_module(module)


def ensure_registered(env_id: str) -> str:
    """Imports the package that registers `env_id`, if the rule allows it.

    Returns:
        The id without its module, for which `gymnasium.make` imports only the entry point.
    """
    module, name = split_env_id(env_id)
    if not module:
        _search_environment_packages(name)
    elif module not in sys.modules and _get_registered_package(name) != module:
        _import_environment_package(module, env_id)
    return name


def isolate_imports(name: str) -> AbstractContextManager[None]:
    """Keeps the dependencies of the environment `name` from resolving in the working directory.

    An id such as `LunarLander-v3` names no module, and still selects one to import (`Box2D`). An
    environment that the user's program registered may be defined there, so it is not isolated.
    """
    is_known = _get_registered_package(name) in (None, *BUILT_IN_PACKAGES, *ENVIRONMENT_PACKAGES)
    return _hide_working_directory() if is_known else nullcontext()


def check_stored_kwargs(kwargs: Mapping[str, JsonValue]) -> None:
    """Raises `InputError` if keyword arguments read from a file name code.

    An environment may import and call such a value. Imported modules are no exception here,
    because `os:system` is in one.
    """
    for parameter, value in kwargs.items():
        for text in _find_code_references(parameter, value):
            raise InputError(
                f"The stored environment's keyword argument {parameter!r} holds {text!r}, which "
                f"names code that the environment could run. If you trust it, pass {parameter!r} "
                "yourself with --env-kwargs."
            )


def _get_registered_package(name: str) -> str | None:
    spec = find_env_spec(name)
    return None if spec is None else get_package(spec.entry_point)


def _search_environment_packages(name: str) -> None:
    """Imports installed packages until one registers `name`, so earlier imports do not matter."""
    for package in ENVIRONMENT_PACKAGES:
        if find_env_spec(name) is not None:
            return
        with suppress(Exception):  # a missing or broken package is not the one that was meant
            _import_environment_package(package, name)


def _import_environment_package(module: str, env_id: str) -> None:
    hint = f"If you trust it, pass it yourself with --env {env_id}."
    if module not in ENVIRONMENT_PACKAGES:
        raise InputError(
            f"its id was read from a file and would import the module {module!r}, which is not "
            f"one of {', '.join(ENVIRONMENT_PACKAGES)}. {hint}"
        )
    with _hide_working_directory():
        spec = find_spec(module)  # runs no code for a top-level name
        if spec is None:
            raise InputError(f"the package {module!r} is not installed. Install it, or pass --env.")
        if spec.origin is not None and _is_in_working_directory(Path(spec.origin)):
            raise InputError(
                f"its id was read from a file and would import {spec.origin}, which is in the "
                f"working directory. {hint}"
            )
        import_module(module)


def _is_in_working_directory(path: Path) -> bool:
    """The interpreter's own directories do not count: a project often contains its `.venv`."""
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    if any(path.resolve().is_relative_to(Path(directory).resolve()) for directory in installed):
        return False
    # Each ancestor is resolved, so that a symbolic link to or from the directory counts.
    return any(
        ancestor.resolve().is_relative_to(Path.cwd().resolve())
        for ancestor in (path, *path.absolute().parents)
    )


def _is_working_directory(entry: str) -> bool:
    try:
        return Path(entry).samefile(Path()) and _is_in_working_directory(Path(entry))
    except OSError:  # the entry or the working directory does not exist
        return False


@contextmanager
def _hide_working_directory() -> Iterator[None]:
    """Removes the working directory from `sys.path`, under any spelling, and then restores it."""
    hidden = [
        (index, entry) for index, entry in enumerate(sys.path) if _is_working_directory(entry)
    ]
    for index, _ in reversed(hidden):
        del sys.path[index]
    try:
        yield
    finally:
        for index, entry in hidden:
            sys.path.insert(index, entry)


def _find_code_references(parameter: str, value: JsonValue) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_code_references(parameter, key)
            yield from _find_code_references(f"{parameter}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _find_code_references(parameter, item)
    elif isinstance(value, str) and _is_code_reference(parameter, value.strip()):
        yield value


def _is_code_reference(parameter: str, text: str) -> bool:
    if text.lower().endswith(_CODE_SUFFIXES):
        return True
    # A single word, such as "random", is a module name only if the parameter says so.
    if not (_QUALIFIED_NAME.fullmatch(text) or _CODE_PARAMETER.search(parameter.lower())):
        return False
    package = get_package(text)
    return re.fullmatch(r"[\w-]+", package) is not None and (
        package in sys.modules
        or find_spec(package) is not None
        or PathFinder.find_spec(package, [str(Path.cwd())]) is not None
    )
