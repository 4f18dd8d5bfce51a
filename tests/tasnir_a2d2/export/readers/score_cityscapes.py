"""Cityscapes' own scores for an export and a folder of predictions, and its table of ids."""

import json
import sys
from pathlib import Path

from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as evaluator
from cityscapesscripts.helpers.labels import labels

export, predictions = sys.argv[1:]
options = evaluator.args
options.predictionPath, options.quiet, options.exportFile = predictions, True, f"{predictions}/out"
truths = sorted(map(str, Path(export).glob("gtFine/*/*/*_gtFine_labelIds.png")))
guesses = [evaluator.getPrediction(options, truth) for truth in truths]
scores = evaluator.evaluateImgLists(guesses, truths, options)
print("\n" + json.dumps({**scores, "trainIds": {label.id: label.trainId for label in labels}}))
