import random
import re

import pytest

from devkit.datasets.a2d2.index import PARTS, IndexBuilder
from devkit.storage import Folder
from devkit.storage.store import runs_in
from devkit.storage.tar import TarIndex

# The layout as Audi's READMEs give it, written without the code under test.
CAMERAS = ["front_center", "front_left", "front_right", "rear_center", "side_left", "side_right"]
PART_BY_KIND = {
    "camera.png": "image", "camera.json": "info", "label.png": "label",
    "instance.png": "instances", "lidar.npz": "lidar", "label3d.json": "boxes",
}  # fmt: skip
NAME = re.compile(r"([0-9]{8})([0-9]{6})_([a-z3]+)_([a-z]+)_([0-9]{9})(\.[a-z]+)")
CAMERA_BY_TAG = {camera.replace("_", ""): camera for camera in CAMERAS}


def random_names(seed):
    rng = random.Random(seed)
    names = set()
    for _ in range(300):
        kind, suffix = rng.choice(list(PART_BY_KIND)).split(".")
        number = rng.choice([0, 1, 999_999_999, rng.randrange(30), rng.randrange(10**9)])
        tag = rng.choice(list(CAMERA_BY_TAG)[: 1 + seed % 6])
        name = f"2018110713325{rng.randrange(2)}_{kind}_{tag}_{number:09d}.{suffix}"
        if rng.random() < 0.5:
            place = rng.randrange(len(name) + 1)
            extra = rng.choice(["", *"_.07x +-é٣\udcff", " (1)", ".part"])
            name = name[:place] + extra + name[place + rng.randrange(2) :]
        names.add(rng.choice([name, name, name.upper(), name[: rng.randrange(1, len(name))]]))
    return rng.sample(sorted(names), len(names))


def expected(names):
    found = {}
    for name in names:
        if match := NAME.fullmatch(name.lower()):
            day, time, kind, tag, number, suffix = match.groups()
            if tag in CAMERA_BY_TAG and (part := PART_BY_KIND.get(kind + suffix)):
                frame = f"{day}_{time}", CAMERA_BY_TAG[tag], int(number)
                found.setdefault((frame, part), set()).add(f"folder/{name}")
    return found


def paths_of(runs):
    return sorted(p for run in runs for p in ([run] if isinstance(run, str) else run.paths()))


@pytest.mark.parametrize("seed", range(20))
def test_the_index_agrees_with_a_plain_pattern(seed, tmp_path):
    names, builder = random_names(seed), IndexBuilder()
    builder.add(Folder(tmp_path), runs_in("folder/", names))
    index, truth = builder.build(), expected(names)
    frames = sorted({frame for frame, _ in truth})
    assert [index.catalog.key(row) for row in range(len(index.catalog))] == [
        "/".join(map(str, frame)) for frame in frames
    ]
    for row, frame in enumerate(frames):
        for part in PARTS:
            file = index.file(row, part)
            assert (file and file.path) in truth.get((frame, part), [None])


@pytest.mark.parametrize("seed", range(20))
def test_runs_hold_every_name_once(seed):
    names = random_names(seed)
    assert paths_of(runs_in("a_b/", names)) == sorted(f"a_b/{name}" for name in names)


@pytest.mark.parametrize("odd", "09/:_aé")
def test_one_odd_letter_anywhere_in_a_regular_folder(odd):
    regular = [f"20181107133258_label_sideleft_{number:09d}.png" for number in (3, 987_654_321)]
    for place in range(len(regular[0])):
        names = sorted({*regular, regular[0][:place] + odd + regular[0][place + 1 :]})
        assert paths_of(runs_in("", names)) == names


@pytest.mark.parametrize("seed", range(20))
def test_a_tar_table_finds_its_names_and_no_others(seed):
    spans = {name: (512 * place, place) for place, name in enumerate(random_names(seed))}
    table = TarIndex.of(spans, None, [])
    for name in [*spans, *random_names(seed + 6)]:
        assert table.find(name) == spans.get(name)
