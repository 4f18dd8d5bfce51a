"""The trainable baselines and their post-processing. Names load on first use.

Most need the `baselines` extra; the CRF, recipes and metrics need no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from devkit.errors import needs_extra
from tasnir_a2d2.shadowing import require_ours

require_ours("baselines")

if TYPE_CHECKING:
    from baselines.card import Card as Card
    from baselines.crf import DenseCrf as DenseCrf
    from baselines.crf import dense_crf as dense_crf
    from baselines.data import Augmentation as Augmentation
    from baselines.data import TorchDataset as TorchDataset
    from baselines.data import collate as collate
    from baselines.inference.loading import Run as Run
    from baselines.inference.loading import load_run as load_run
    from baselines.metrics import Scores as Scores
    from baselines.metrics import confusion as confusion
    from baselines.models import build_network as build_network
    from baselines.recipes import Recipe as Recipe
    from baselines.recipes import load_recipe as load_recipe
    from baselines.stages.fitted import Stages as Stages
    from baselines.stages.storing import load_stages as load_stages

_NAMES = {
    "baselines.card": ["Card"],
    "baselines.crf": ["DenseCrf", "dense_crf"],
    "baselines.data": ["Augmentation", "TorchDataset", "collate"],
    "baselines.inference.loading": ["Run", "load_run"],
    "baselines.metrics": ["Scores", "confusion"],
    "baselines.models": ["build_network"],
    "baselines.recipes": ["Recipe", "load_recipe"],
    "baselines.stages.fitted": ["Stages"],
    "baselines.stages.storing": ["load_stages"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needs_extra("baselines"):
            return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
