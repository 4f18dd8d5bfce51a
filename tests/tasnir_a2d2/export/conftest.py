import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import tasnir_a2d2 as ta
from benchmarks.real_frames import compose
from devkit.drive.trajectory import Trajectory


@pytest.fixture(scope="session")
def ultralytics_reader(tmp_path_factory):
    """Runs `readers/run_ultralytics.py` without telemetry or downloads, and gives its JSON."""
    if not find_spec("ultralytics"):
        pytest.skip("needs Ultralytics: run make test")
    home = tmp_path_factory.mktemp("ultralytics")
    (home / "Ultralytics").mkdir()
    (home / "Ultralytics" / "Arial.ttf").touch()  # it downloads this font, even without plots
    switches = {"YOLO_CONFIG_DIR": str(home), "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}

    def run(folder):
        command = [
            sys.executable,
            "-I",
            Path(__file__).parent / "readers/run_ultralytics.py",
            folder,
        ]
        done = subprocess.run(
            command, env=os.environ | switches, cwd=home, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.fixture(scope="session")
def real_frame(real_data, tmp_path_factory):
    """One frame with everything, from real files that belong to different frames."""
    return ta.open(compose(real_data, tmp_path_factory.mktemp("real_frame"), frames=1))


@pytest.fixture(scope="session")
def true_poses(drive_truth, tmp_path_factory):
    """A TUM file."""
    times = [frame.timestamp_us for frame in drive_truth.frames.values()]
    times = np.arange(min(times) - 300_000, max(times) + 300_000, 10_000)
    path = tmp_path_factory.mktemp("poses") / "truth.tum"
    Trajectory(times, drive_truth.world_from_vehicle(times)).write_tum(path)
    return path
