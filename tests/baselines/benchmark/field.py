"""Fixtures: a small data set in which only NIR tells two classes apart, and a run on it."""

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import TINY

# Grass and bush look alike, and differ only in NIR.
COLORS = np.array([[150, 110, 90], [70, 150, 60], [70, 150, 60]], np.uint8)
NIR = np.array([90, 120, 220], np.uint8)


@pytest.fixture(scope="session")
def write_field():
    """Writes 48x32 frames: soil above, and below it grass and bush on either side by turns."""

    def write(root, counts=(4, 4, 3), classes=("soil", "grass", "bush"), nir=True, prefix=""):
        random = np.random.default_rng(0)
        patterns = {"image": "rgb", "label": "label"} | ({"nir": "nir"} if nir else {})
        lines = [f'{kind} = "{{split}}/{{id}}_{end}.png"' for kind, end in patterns.items()]
        root.mkdir(exist_ok=True)
        (root / "dataset.toml").write_text("\n".join([f"classes = {list(classes)}", *lines]))
        for split, count in zip(("train", "val", "test"), counts, strict=True):
            (root / split).mkdir()
            for number in range(count):
                label = np.full((32, 48), 1 + number % 2, np.uint8)
                label[:, random.integers(16, 32) :] = 2 - number % 2
                label[: random.integers(8, 14)] = 0
                noise = random.integers(0, 20, (32, 48, 4), np.uint8)
                layers = {"rgb": COLORS[label][..., ::-1] + noise[..., :3], "label": label}
                layers["nir"] = NIR[label] + noise[..., 3]
                label[0] = 255
                for end in patterns.values():
                    cv2.imwrite(str(root / split / f"{prefix}{number:03d}_{end}.png"), layers[end])
        return root

    return write


@pytest.fixture(scope="session")
def field_folder(write_field, tmp_path_factory):
    return write_field(tmp_path_factory.mktemp("field"))


@pytest.fixture(scope="session")
def field(field_folder):
    return ta.open(field_folder)


@pytest.fixture(scope="session")
def train_tiny():
    pytest.importorskip("torch")
    settings = {"pretrained": False, "learning_rate": 0.03, "precision": "fp32", "device": "cpu"}
    return lambda data, out, steps=1: ta.train(data, out, steps=steps, **TINY, **settings).out


@pytest.fixture(scope="session")
def run(field, train_tiny, tmp_path_factory):
    return train_tiny(field, tmp_path_factory.mktemp("run"), steps=20)


@pytest.fixture(scope="session")
def outcome(field, run, tmp_path_factory):
    """The only benchmark of `run`. Other tests take a copy of the run, so that its stages stay."""
    return ta.benchmark(field, tmp_path_factory.mktemp("benchmark"), checkpoint=run)


@pytest.fixture
def run_copy(run, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.safetensors").write_bytes((run / "model.safetensors").read_bytes())
    return tmp_path / "run"
