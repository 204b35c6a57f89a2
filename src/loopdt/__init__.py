"""Train, evaluate and save stacked and looped Decision Transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loopdt.envs.registry import register_environments
from loopdt.specs.errors import DivergenceError, InputError, LoopdtError, LoopdtWarning
from loopdt.specs.version import __version__

if TYPE_CHECKING:
    from loopdt.acting.evaluation import evaluate
    from loopdt.data.episodes import Episodes
    from loopdt.data.load import load_episodes
    from loopdt.data.minari_writer import save_minari
    from loopdt.models.config import ModelConfig
    from loopdt.models.transformer import DecisionTransformer
    from loopdt.policy.exchange.exporting import export
    from loopdt.policy.policy import Policy
    from loopdt.probes.probe import probe
    from loopdt.reports.probe_report import save_probe
    from loopdt.reports.report import report
    from loopdt.runs.collecting import collect
    from loopdt.runs.importing import import_policy
    from loopdt.runs.train import train
    from loopdt.studies.study import study

__all__ = [
    "DecisionTransformer",
    "DivergenceError",
    "Episodes",
    "InputError",
    "LoopdtError",
    "LoopdtWarning",
    "ModelConfig",
    "Policy",
    "__version__",
    "collect",
    "evaluate",
    "export",
    "import_policy",
    "load_episodes",
    "probe",
    "report",
    "save_minari",
    "save_probe",
    "study",
    "train",
]

# Imported on first use, so that `--help`, `inspect` and the environments do not wait for torch.
_MODULES = {
    "DecisionTransformer": "models.transformer",
    "Episodes": "data.episodes",
    "ModelConfig": "models.config",
    "Policy": "policy.policy",
    "collect": "runs.collecting",
    "evaluate": "acting.evaluation",
    "export": "policy.exchange.exporting",
    "import_policy": "runs.importing",
    "load_episodes": "data.load",
    "probe": "probes.probe",
    "report": "reports.report",
    "save_minari": "data.minari_writer",
    "save_probe": "reports.probe_report",
    "study": "studies.study",
    "train": "runs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'loopdt' has no attribute {name!r}")
    return getattr(import_module(f"loopdt.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


register_environments()
