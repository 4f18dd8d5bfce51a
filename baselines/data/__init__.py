"""From samples to tensors."""

from baselines.data.augmentation import Augmentation
from baselines.data.dataset import TorchDataset, collate

__all__ = ["Augmentation", "TorchDataset", "collate"]
