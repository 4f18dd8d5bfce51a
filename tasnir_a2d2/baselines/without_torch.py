"""The public names of the baselines that need no extra."""

from baselines.card import Card
from baselines.postprocess.crf import DenseCrf, dense_crf
from baselines.recipes import Recipe, load_recipe
from devkit.metrics.masks import Scores, confusion

__all__ = ["Card", "DenseCrf", "Recipe", "Scores", "confusion", "dense_crf", "load_recipe"]
