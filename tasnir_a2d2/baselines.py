"""The trainable baselines and their post-processing. Names load on first use.

Most need the `baselines` extra; the CRF, recipes and metrics need no torch.
"""

from typing import TYPE_CHECKING

from devkit.errors import needs_extra
from tasnir_a2d2.lazy import loaders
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

_LOADERS = loaders(__file__)

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _LOADERS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needs_extra("baselines"):
            return _LOADERS[name]()


def __dir__() -> list[str]:
    return sorted(_LOADERS)
