"""Output folders that release 0.1 wrote from the stored pack. They must never be written again."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tasnir_a2d2 as ta
from tasnir_a2d2.jobs.plan import digest
from tests.support import edit_json
from tests.tasnir_a2d2.export.outputs import contents, manifest

TESTS = Path(__file__).parents[2]
WRITTEN_AT = 1_700_000_000


@pytest.fixture
def source(tmp_path):
    folder = shutil.copytree(TESTS / "devkit/datasets/pack/version-1/pack", tmp_path / "source")
    for path in folder.iterdir():
        os.utime(path, (WRITTEN_AT, WRITTEN_AT))
    return folder


def earlier_output(name, source):
    """Copy a stored folder, and tell it where its source now is."""
    out = shutil.copytree(TESTS / "tasnir_a2d2/jobs/version-1" / name, source.with_name("out"))
    place = digest([str(source.resolve())])
    edit_json(out / "manifest.json", lambda record: record["settings"].update(source=place))
    return out


def frame_files(out):
    files = contents(out)
    return {name: files[name] for task in manifest(out)["tasks"] for name in task["sizes"]}


@pytest.mark.parametrize("to", ["kitti", "hdf5"])
def test_finished_frames_are_not_written_again(source, to):
    before = frame_files(out := earlier_output(to, source))
    assert ta.convert(ta.open(source), out, to=to).resumed == 1
    assert frame_files(out) == before
    assert manifest(out)["complete"]


@pytest.mark.parametrize("to", ["kitti", "hdf5"])
def test_a_source_that_was_only_copied_is_accepted(source, to):
    out = earlier_output(to, source)
    (source / "shard-00000.h5").touch()
    assert manifest(ta.convert(ta.open(source), out, to=to).out)["complete"]


@pytest.mark.parametrize(("near", "offset"), [(b"ROWS", 8), (b".label", 2)])
def test_a_damaged_shard_is_repaired(source, near, offset):
    shard = (out := earlier_output("hdf5", source)) / "shard-00000.h5"
    content = bytearray(shard.read_bytes())
    content[content.index(near) + offset] ^= 1
    shard.write_bytes(content)
    assert ta.convert(ta.open(source), out, to="hdf5").resumed == 0
    for name in "image", "label", "instances":
        np.testing.assert_array_equal(*(getattr(ta.open(p)[0], name)() for p in (out, source)))


def test_a_coco_export_is_recognised_and_gains_its_new_files(source):
    out = earlier_output("coco", source)
    before = contents(out)
    assert [ta.convert(ta.open(source), out, to="coco").resumed for _ in range(2)] == [0, 1]
    after = contents(out)
    assert after.keys() - before.keys() == {"ids.csv", "annotations/polygons/instances_train.json"}
    name = "annotations/instances_train.json"
    assert json.loads(after[name])["annotations"] == json.loads(before[name])["annotations"]


@pytest.mark.parametrize("keep_hidden", [False, True])
def test_output_that_a_release_corrected_is_written_anew(source, keep_hidden):
    project = partial(ta.project, ta.open(source), earlier_output("depth", source), kind="depth")
    assert [project(keep_hidden=keep_hidden).resumed for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("to", ["kitti", "hdf5"])
def test_output_outlives_a_source_that_has_lost_its_boxes(source, to):
    def drop_boxes(table):
        table["groups"][0]["frames"][0][2] &= ~(1 << 5)

    before = frame_files(out := earlier_output(to, source))
    edit_json(source / "pack.json", drop_boxes)
    (source / "shard-00000.h5").touch()
    for _ in range(2):
        with pytest.raises(ta.FramesFailedError, match="earlier output is kept"):
            ta.convert(ta.open(source), out, to=to)
    assert frame_files(out) == before
