from .with_torch import (
    Augmentation,
    Run,
    Stages,
    TorchDataset,
    build_network,
    collate,
    load_run,
    load_stages,
)
from .without_torch import Card, DenseCrf, Recipe, Scores, confusion, dense_crf, load_recipe

__all__ = [
    "Augmentation",
    "Card",
    "DenseCrf",
    "Recipe",
    "Run",
    "Scores",
    "Stages",
    "TorchDataset",
    "build_network",
    "collate",
    "confusion",
    "dense_crf",
    "load_recipe",
    "load_run",
    "load_stages",
]
