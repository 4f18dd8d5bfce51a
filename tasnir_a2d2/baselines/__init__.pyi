# lazy_loader reads these names at run time, and makes `__all__` of them.
from .with_numba import Stages as Stages
from .with_numba import load_stages as load_stages
from .with_torch import Augmentation as Augmentation
from .with_torch import ClipDataset as ClipDataset
from .with_torch import TorchDataset as TorchDataset
from .with_torch import build_network as build_network
from .with_torch import collate as collate
from .without_torch import Card as Card
from .without_torch import DenseCrf as DenseCrf
from .without_torch import Recipe as Recipe
from .without_torch import Run as Run
from .without_torch import Scores as Scores
from .without_torch import confusion as confusion
from .without_torch import dense_crf as dense_crf
from .without_torch import load_recipe as load_recipe
from .without_torch import load_run as load_run
