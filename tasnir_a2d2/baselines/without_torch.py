"""The public names of the baselines that need no extra."""

from baselines.card import Card as Card
from baselines.inference.predictor import Run as Run
from baselines.inference.predictor import load_run as load_run
from baselines.postprocess.crf import DenseCrf as DenseCrf
from baselines.postprocess.crf import dense_crf as dense_crf
from baselines.recipes import Recipe as Recipe
from baselines.recipes import load_recipe as load_recipe
from devkit.metrics.masks import Scores as Scores
from devkit.metrics.masks import confusion as confusion
