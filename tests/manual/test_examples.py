import runpy
import sys

import pytest

from tests.support import ROOT

EXAMPLES = ROOT / "examples"
# These are run in tests/devkit/datasets/test_registry.py and tests/baselines/postprocess.
TESTED_ELSEWHERE = {"kitti_odometry.py", "fuse_a_stream.py"}
RUNS = {
    "feed_xmuda.py": (["a2d2", "out"], "xmuda/preprocess/train.pkl"),
    "label_points.py": (["a2d2", "out"], "*/*/*.npz"),
    "own_vis_nir_folder.py": (["tas-nir", "out"], "**/*.*"),
    "pick_a_subset.py": (["a2d2", "out"], "near_pedestrians.txt"),
    "plug_in_model.py": (["camvid", "out", "2"], "**/report.html"),
    "score_a_detector.py": (["a2d2", "out"], "worst.png"),
    "steering_table.py": (["a2d2", "out"], "**/steering.csv"),
    "ten_pairs_to_onnx.py": (["tas-nir", "out"], "robot/*.onnx"),
    "torch_loop.py": (["camvid", "1"], None),
    "train_steering.py": (["out"], None),
    "view_drive.py": (["a2d2", "out"], "*.mp4"),
}


@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - TESTED_ELSEWHERE)
)
def test_an_example_runs(name, workspace, monkeypatch, capsys):
    arguments, written = RUNS[name]
    for module in "segmentation_models_pytorch", "av", "rerun":
        pytest.importorskip(module)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert capsys.readouterr().out
    assert written is None or list((workspace / "out").glob(written))


def test_the_tutorial_runs_and_shows_its_pictures(tmp_path, monkeypatch):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(EXAMPLES / "tutorial.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    pages = "".join(data.get("text/html", "") for data in shown)
    assert "<th>scene</th>" in pages and "data:image/jpeg" in pages
    assert sum("image/png" in data for data in shown) == 4
