"""Time fusion without the CRF, against the `quick` network on ONNX Runtime for the same frame.

    python -m benchmarks.fusion [--rounds 15] [--shrink 1]

The frames are real, and in memory. The networks are untrained, which does not change their time.
The stages are fitted on the frame itself. Fusion covers all that follows the logits: the local
temperature, the correction of NIR, the evidence and the labels.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import tasnir_a2d2 as ta
from baselines.card import Card, InputGeometry
from baselines.checkpoint import MODEL_FILE, encode_checkpoint
from baselines.models import build_network
from baselines.postprocess.frame import FrameImages
from baselines.postprocess.nir_correction import NirReference
from baselines.postprocess.nir_fusion import count_cells
from baselines.postprocess.pipeline import BEST, Fusion, Pipeline
from baselines.postprocess.temperature import TemperatureNetwork
from benchmarks.harness import Row, compare, real_data, report


def exported_network(sample: ta.Sample, folder: Path) -> ta.baselines.Run:
    recipe = ta.baselines.load_recipe("quick", pretrained=False)
    geometry, classes = InputGeometry.of(sample), sample.taxonomy
    card = Card(
        recipe=recipe, taxonomy=classes, geometry=geometry, split="", frames=(), step=recipe.steps
    )
    weights = build_network(recipe, len(classes)).model.state_dict()
    (folder / MODEL_FILE).write_bytes(encode_checkpoint(weights, card))
    ta.export_model(folder, folder / "model.onnx")
    return ta.baselines.load_run(folder / "model.onnx")


def evidence_stages(sample: ta.Sample) -> ta.baselines.Stages:
    frame, classes = FrameImages(sample), len(sample.taxonomy)
    return ta.baselines.Stages(
        TemperatureNetwork.initial(classes, "ranked", 1),
        (),
        sample.taxonomy,
        InputGeometry.of(sample),
        {"corrected": NirReference.fit([(frame.bands, frame.label)], classes)},
        {("corrected", "ndvi"): count_cells(frame.bands.cells("ndvi"), frame.label, classes)},
        {BEST: Pipeline(fusion=Fusion("evidence", "ndvi", 2, True, 0.5), nir="corrected")},
    )


def row(name: str, stored: ta.Sample, width: int, height: int, rounds: int) -> Row:
    view = stored.resized(width=width, height=height)
    sample = ta.Sample.from_arrays(view.image(), view.nir(), view.label(), view.taxonomy)
    stages = evidence_stages(sample)
    assert stages.references["corrected"].edge_agreement > 0.1, "the check of alignment must run"
    with tempfile.TemporaryDirectory() as folder:
        network = exported_network(sample, Path(folder))
    # An untrained network's logits are nearly equal, so the label gives them a realistic spread.
    logits = network.logits(sample) + 5 * (np.arange(stages.classes)[:, None, None] == view.label())
    logits = logits.astype(np.float32)
    return compare(
        f"{name} at {width}x{height}, {stages.classes} classes",
        lambda: stages.labels(sample, logits),
        lambda: network.logits(sample),
        target=3,
        rounds=rounds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--shrink", type=int, default=1, help="divide each side by this")
    options = parser.parse_args()
    cases = (
        ("CWFID", ta.open(real_data() / "cwfid")[0], 648, 483),
        ("GOOSE", ta.open(real_data() / "goose").relabeled("tas500")[0], 1200, 480),
    )
    report(
        "Fusion without the CRF (ours), against quick's network on ONNX Runtime in fp32 (peer)",
        (
            row(name, sample, width // options.shrink, height // options.shrink, options.rounds)
            for name, sample, width, height in cases
        ),
    )


if __name__ == "__main__":
    main()
