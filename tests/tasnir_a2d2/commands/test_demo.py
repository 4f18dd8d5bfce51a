import json
from pathlib import Path

import cv2

import tasnir_a2d2 as ta


def test_the_demo_makes_what_it_points_to(a2d2, tmp_path):
    stdout = a2d2("demo", tmp_path).stdout
    *paths, last = stdout.split("synthetic. Have a look:\n")[1].splitlines()
    results = [Path(line.strip()) for line in paths]
    assert last.endswith(f"a2d2 browse {tmp_path}/data/labelled")
    assert 20 < json.loads((tmp_path / "out/scores/results.json").read_text())["map_bev"] < 100
    assert all(path.exists() for path in results)
    assert [cv2.imread(str(p)).std() > 30 for p in results if p.suffix == ".png"] == [True] * 3
    assert ta.open(tmp_path / "out/pack").keys() == [
        *ta.synthetic.load_truth(tmp_path / "data/labelled").frames
    ]


def test_the_demo_leaves_other_folders_alone(a2d2, tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "holds other files" in a2d2("demo", tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
