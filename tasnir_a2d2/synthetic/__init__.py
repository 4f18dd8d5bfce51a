"""Synthetic data in the layouts of A2D2 and TAS-NIR, with its ground truth.

This package shares no geometry code and no reader with the rest of the library, so its files can
test them. The writers are in `labelled`, `drive` and `offroad`. They build a `scene`, such as the
`town`, move a `rig` through it (`motion`), and simulate its sensors (`raycast` and `lidar`).
"""

from tasnir_a2d2.synthetic.detector import write_detections
from tasnir_a2d2.synthetic.drive import DRIVE_SCENE, write_drive
from tasnir_a2d2.synthetic.labelled import write_labelled
from tasnir_a2d2.synthetic.offroad import write_offroad
from tasnir_a2d2.synthetic.output import MARKER
from tasnir_a2d2.synthetic.rig import CAMERAS, LIDARS, Misalignment, TrueCamera, TrueRig
from tasnir_a2d2.synthetic.truth import TrueBox, TrueFrame, TrueReturns, Truth, load_truth

__all__ = [
    "CAMERAS",
    "DRIVE_SCENE",
    "LIDARS",
    "MARKER",
    "Misalignment",
    "TrueBox",
    "TrueCamera",
    "TrueFrame",
    "TrueReturns",
    "TrueRig",
    "Truth",
    "load_truth",
    "write_detections",
    "write_drive",
    "write_labelled",
    "write_offroad",
]
