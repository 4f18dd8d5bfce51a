"""The public names that need no extra, but whose import loads Numba, which is slow."""

from baselines.postprocess.stages import Stages as Stages
from baselines.postprocess.stages import load_stages as load_stages
