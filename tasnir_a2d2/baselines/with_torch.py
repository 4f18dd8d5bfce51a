"""The public names of the baselines that need the `baselines` extra."""

from devkit.errors import needs_extra

with needs_extra("baselines"):
    from baselines.augmentation import Augmentation as Augmentation
    from baselines.clip_dataset import ClipDataset as ClipDataset
    from baselines.models import build_network as build_network
    from baselines.torch_dataset import TorchDataset as TorchDataset
    from baselines.torch_dataset import collate as collate
