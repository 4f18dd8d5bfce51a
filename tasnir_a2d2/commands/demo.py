"""`ta.demo`, which writes synthetic data and runs the main commands on it as a user would."""

import shlex
import shutil
from contextlib import chdir
from importlib import import_module
from pathlib import Path

from devkit.errors import RequestError, needs_extra
from devkit.reporting import status
from devkit.writing import LOCK_FILE, exclusive, writing
from tasnir_a2d2 import synthetic

_NOTE = "The data in this folder is synthetic: `a2d2 demo` wrote it, and will replace it.\n"
_COMMANDS = [
    "info data/labelled",
    "check data/labelled",
    "visualize data/labelled -o out/sheet.png",
    "project data/labelled --as overlay -o out/overlay",
    "project data/labelled --as depth -o out/depth",
    "project data/labelled --as points -o out/points",
    "convert data/labelled --to hdf5 --undistort --size 960x604 -o out/pack",
    "visualize data/drive -o out/drive.png",
    "convert data/drive --to csv --horizon 0.5 -o out/steering",
    "visualize data/offroad -o out/vis-nir.png",
    "convert data/labelled --has boxes --to kitti -o out/kitti",
]
_SCORING = "evaluate data/labelled --predictions data/detections --export out/kitti --split all"
_BASELINE_COMMANDS = [
    "train data/offroad --recipe quick --steps 250 -o out/run",
    "benchmark data/offroad --checkpoint out/run -o out/benchmark",
]


def demo(folder: str | Path = "demo", *, baselines: bool = False) -> list[Path]:
    """Write a small synthetic data set, and run the main commands on it.

    Each command is printed before it runs. The working directory is `folder` during the call.

    Args:
        folder: A new or empty folder, or that of an earlier demo. The data goes into `data/`, and
            the results into `out/`.
        baselines: Also train and benchmark a small network, which needs the `baselines` extra.

    Returns:
        The absolute paths of the results that are worth opening first.

    Raises:
        RequestError: The folder holds other files, or another demo is running in it.
        MissingError: The `baselines` extra is needed and not installed.
    """
    root = Path(folder).expanduser().absolute()
    if baselines:
        with needs_extra("baselines"):
            import timm  # noqa: F401 (fail before the data is written)
    with exclusive(root), chdir(root):
        _claim(root)
        status("Ray-casting a synthetic town (the first run also compiles) ...")
        synthetic.write_labelled(root / "data/labelled")
        synthetic.write_drive(root / "data/drive", seconds=1.0, lidar_density=0.25)
        synthetic.write_offroad(root / "data/offroad")
        for line in _COMMANDS:
            _remove_output(root, line)
            _run(line)
        shutil.rmtree(root / "data/detections", ignore_errors=True)
        synthetic.write_detections(root / "out/kitti", root / "data/detections")
        _remove_output(root, line := f"{_SCORING} -o out/scores")
        _run(line)
        for line in _BASELINE_COMMANDS * baselines:  # a network is resumed, and never deleted
            _run(line)
    out = root / "out"
    return [*sorted(out.glob("*.png")), out / "overlay", *sorted(out.glob("*/report.html"))]


def _claim(root: Path) -> None:
    """Mark the folder as a demo's, or refuse it, so that no other files are ever replaced."""
    marker = root / "SYNTHETIC-DEMO.txt"
    with writing(root):
        if not marker.exists() and any(path.name != LOCK_FILE for path in root.iterdir()):
            raise RequestError(f"{root} holds other files. Name a new or empty folder.")
        marker.write_text(_NOTE)


def _remove_output(root: Path, line: str) -> None:
    """Delete a command's output folder, which another release may have written differently."""
    if (output := root / line.partition(" -o ")[2]) != root and output.is_dir():
        with writing(output):
            shutil.rmtree(output)


def _run(line: str) -> None:
    """Print and run one `a2d2` command line in this process."""
    status(f"\n$ a2d2 {line}")
    name, *arguments = shlex.split(line)
    # The command line lies above this module, so it is imported only here, by name.
    command = import_module("tasnir_a2d2.cli").load_command(name)
    command.main(arguments, f"a2d2 {name}", standalone_mode=False)
