import json
import re
import subprocess
import sys

import pytest

import tasnir_a2d2 as ta
from tests.support import IMAGE_KEY

# Users' scripts rely on these, so they are not taken from the code.
COMMANDS = [
    "demo", "info", "stats", "check", "convert", "project", "visualize", "map", "calibrate",
    "train", "evaluate", "predict", "benchmark", "download", "browse", "table", "export-model",
]  # fmt: skip


def test_info_counts_the_real_files(a2d2, real_data):
    summary = json.loads(a2d2("info", real_data / "a2d2", "--json").stdout)
    assert summary["modalities"] == {"image": 1, "label": 4, "lidar": 1, "boxes": 1}
    assert (summary["frames"], summary["cameras"]) == (5, ["front_center"])
    assert summary["splits"]["authors/val"] == summary["splits"]["xmuda/test"] == 1
    table = a2d2("info", real_data / "a2d2").stdout
    assert all(scene in table for scene in summary["scenes"])


def test_the_view_options_are_the_views(a2d2, incomplete, incomplete_folder, tmp_path):
    options = ["--key", IMAGE_KEY, "--undistort", "--crop", "0,25,480,240", "--size", "96x48"]
    a2d2(
        "convert",
        incomplete_folder,
        *options,
        "--taxonomy",
        "a2d2-18",
        "--to",
        "hdf5",
        "-o",
        tmp_path,
    )
    view = incomplete.undistorted().cropped(left=0, top=25, width=480, height=240)
    expected = view.resized(width=96, height=48).relabeled("a2d2-18")[IMAGE_KEY]
    (sample,) = ta.open(tmp_path)
    assert sample.camera == expected.camera
    assert (sample.label() == expected.label()).all()


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        (["--size", "big"], "WxH"),
        (["--camera", "roof"], "front_center"),
        (["--key", "nonsense"], "Keys look like"),
        (["--taxonomy", "ade20k"], "a2d2-18"),
        (["--crop", "0,0,5000,10"], "does not fit"),
        (["--as", "overlay", "--dense"], "applies to depth"),
        (["--as", "points", "--frame", "moon"], "vehicle"),
    ],
)
def test_a_wrong_call_exits_with_2_and_writes_nothing(
    a2d2, labelled_folder, tmp_path, options, hint
):
    result = a2d2("project", labelled_folder, *options, "-o", tmp_path / "out", status=2)
    assert hint in result.stderr
    assert not (tmp_path / "out").exists()


def test_nothing_is_written_into_a_data_set(a2d2, labelled_folder, tmp_path):
    (tmp_path / "link").symlink_to(labelled_folder)
    for command in ["project"], ["visualize"], ["convert", "--to", "hdf5"]:
        result = a2d2(*command, labelled_folder, "-o", tmp_path / "link/new.png", status=2)
        assert "inside the data set" in result.stderr


def test_the_help_lists_the_commands(a2d2):
    listing = a2d2("--help").stdout.partition("Commands:")[2]
    assert sorted(re.findall(r"^  ([\w-]+)", listing, re.MULTILINE)) == sorted(COMMANDS)


@pytest.mark.parametrize("name", ["convert", "project", "stats", "train", "evaluate", "predict"])
def test_the_help_has_a_commands_own_options_before_the_shared_ones(a2d2, name):
    _, *parts = re.split(r"^(\w[\w ]+):\n", a2d2(name, "--help").stdout, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    shared = {
        "Selecting frames": "--scene",
        "Views": "--undistort",
        "Opening the data": "--calibration",
        "Running": "--workers",
    }
    assert list(sections) == ["Options", *shared]
    for title, option in shared.items():
        assert [t for t, text in sections.items() if f"\n  {option} " in f"\n{text}"] == [title]


def test_only_the_help_of_download_imports_numpy():
    code = (
        "import sys; from tasnir_a2d2.cli import load_command;"
        f"[load_command(name) for name in {COMMANDS} if name != 'download'];"
        "sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_is_in_the_library(a2d2, name):
    assert a2d2(name, "--help").stdout.startswith("Usage:")
    assert callable(
        ta.calibrate_lidars if name == "calibrate" else getattr(ta, name.replace("-", "_"))
    )


@pytest.mark.parametrize(
    ("module", "options", "extra"),
    [
        ("matplotlib.figure", ["--show", "rig", "-o", "x.png"], "viz-headless"),
        ("av", ["-o", "x.mp4"], "viz-headless"),
        ("rerun", ["-o", "x.rrd"], "viz-headless"),
        ("open3d", [], "viz"),
    ],
)
def test_a_missing_extra_gives_the_install_line_of_the_smallest_one(
    a2d2, labelled_folder, tmp_path, monkeypatch, module, options, extra
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tasnir_a2d2.draw.window._has_x_display", lambda: True)
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "tasnir_a2d2.draw.recording", raising=False)
    result = a2d2("visualize", labelled_folder, *options, status=1)
    assert f"pip install '.[{extra}]'" in result.stderr
    assert not list(tmp_path.iterdir())
