"""The public names of the baselines that need the `baselines` extra."""

from devkit.errors import needs_extra

with needs_extra("baselines"):
    from baselines.inference.predictor import Run, load_run
    from baselines.models import build_network
    from baselines.postprocess.stages import Stages, load_stages
    from baselines.torch_dataset import Augmentation, TorchDataset, collate

__all__ = [
    "Augmentation",
    "Run",
    "Stages",
    "TorchDataset",
    "build_network",
    "collate",
    "load_run",
    "load_stages",
]
