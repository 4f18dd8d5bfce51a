from importlib.util import find_spec

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from tests.support import TINY

COLORS = np.array([[40, 40, 200], [40, 200, 40], [200, 40, 40]], np.uint8)
NARROW = {"pretrained": False, "head_channels": 8, "decoder_channels": 8}
VARIANTS = [
    {},
    {"model": "pspnet", "auxiliary_weight": 0.4, "output_stride": 8},
    {"stages": 4, "separable": True, "nir": True},
    {"backbone": "resnet50"},
]


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny tensors gain nothing from more."""
    if find_spec("torch"):
        import torch

        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shapes_folder(tmp_path_factory):
    """64x48 images in which the colour shows the class, with an ignored top row."""
    root, random = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    (root / "dataset.toml").write_text(
        'classes = ["water", "grass", "brick"]\nimage = "{split}/{id}_rgb.png"\n'
        'nir = "{split}/{id}_nir.png"\nlabel = "{split}/{id}_label.png"\n'
    )
    for number, split in enumerate(["train"] * 6 + ["val"] * 2 + ["test"] * 3):
        label = np.zeros((48, 64), np.uint8)
        label[random.integers(16, 32) :] = 1
        left, top = random.integers(2, 44), random.integers(2, 28)
        label[top : top + 18, left : left + 18] = 2
        image = COLORS[label] + random.integers(0, 30, (48, 64, 3), np.uint8)
        layers = {"rgb": image[..., ::-1], "nir": label * 100, "label": label}
        label[0] = 255
        (root / split).mkdir(exist_ok=True)
        for name, pixels in layers.items():
            cv2.imwrite(str(root / split / f"{number:02d}_{name}.png"), pixels)
    return root


@pytest.fixture(scope="session")
def shapes(shapes_folder):
    return ta.open(shapes_folder)


@pytest.fixture(scope="session")
def tiny():
    """Overrides that make `quick` take a moment, with no download."""
    return {**TINY, "pretrained": False, "steps": 2, "precision": "fp32", "device": "cpu"}


@pytest.fixture(scope="session")
def run(shapes, tiny, tmp_path_factory):
    """A network that has learnt the shapes."""
    pytest.importorskip("torch")
    settings = {"steps": 40, "batch_size": 4, "learning_rate": 0.03, "decoder_channels": 16}
    return ta.train(shapes, tmp_path_factory.mktemp("run"), **tiny | settings)


@pytest.fixture(scope="session")
def plug_in(tmp_path_factory):
    """A user's model, which leaves a file behind whenever its code runs."""
    file = tmp_path_factory.mktemp("plug_in") / "my_models.py"
    file.write_text(
        "from pathlib import Path\n"
        "from torch import nn\n"
        "Path(__file__).with_suffix('.ran').touch()\n"
        "def small(num_classes, in_channels, width=4):\n"
        "    return nn.Sequential(nn.Conv2d(in_channels, width, 2, 2), nn.BatchNorm2d(width),\n"
        "                         nn.Dropout(0.2), nn.Conv2d(width, num_classes, 1))\n"
        "def wrong(num_classes, in_channels):\n"
        "    return nn.Conv2d(in_channels, num_classes + 1, 1)\n"
    )
    return file


@pytest.fixture(scope="session")
def small(tiny, plug_in):
    """Overrides for the cheapest run of all."""
    return {**tiny, "model": f"{plug_in}:small"}


@pytest.fixture
def write_frames(tmp_path):
    """Writes 32x24 frames of soil with a plant, each with its own noise, into `tmp_path/data`."""

    def write(ids, classes=("soil", "plant"), plant=1, root=tmp_path / "data", folders=""):
        root.mkdir(exist_ok=True)
        (root / "dataset.toml").write_text(
            f'classes = {list(classes)}\nimage = "{folders}{{id}}_rgb.png"\n'
            f'label = "{folders}{{id}}_label.png"\n'
        )
        for name in ids:
            random = np.random.default_rng([*f"{root.name}/{name}".encode()])
            label = np.zeros((24, 32), np.uint8)
            label[4:16, (left := random.integers(0, 20)) : left + 12] = plant
            image = COLORS[label] + random.integers(0, 30, (24, 32, 3), np.uint8)
            (root / str(name)).parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(f"{root}/{name}_rgb.png", image)
            cv2.imwrite(f"{root}/{name}_label.png", label)
        return root

    return write


@pytest.fixture(scope="module", params=VARIANTS, ids=str)
def variant(request):
    """A recipe and its built-in network, whose batch norms have statistics like trained ones."""
    torch = pytest.importorskip("torch")
    recipe = ta.baselines.load_recipe("quick", **NARROW | request.param)
    torch.manual_seed(0)
    network = ta.baselines.build_network(recipe, 5)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(norm.weight, 0.5, 1), torch.nn.init.normal_(norm.bias, 0.1, 0.1)
            norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.5, 2)
    return recipe, network
