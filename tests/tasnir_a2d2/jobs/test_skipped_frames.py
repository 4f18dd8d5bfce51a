"""A report says why frames were skipped."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import tasnir_a2d2 as ta
from tasnir_a2d2.jobs import run
from tests.support import file_of
from tests.tasnir_a2d2.jobs.toy import Keys


@dataclass(frozen=True)
class Needy(Keys):
    needs = "lidar", "label"


@dataclass(frozen=True)
class Reading(Keys):
    def write_frame(self, sample, index, output):
        sample.lidar()
        if index > 3:
            raise ta.MissingError(f"The pose of frame {index} is unknown.")


@dataclass(frozen=True)
class Halving(Keys):
    def prepare(self, dataset):
        return dataset[::2]


@pytest.fixture(scope="module")
def lacking(labelled, labelled_folder, tmp_path_factory):
    """The first two frames have no lidar, and the second and third have no label."""
    folder = shutil.copytree(labelled_folder, tmp_path_factory.mktemp("lacking") / "data")
    for places, kind in ((0, 1), "lidar"), ((1, 2), "label"):
        for place in places:
            for path in folder.rglob(f"*_{kind}_*_{labelled[place].frame_number:09}.*"):
                path.unlink()
    return ta.open(folder)


def test_each_frame_counts_under_the_first_modality_that_it_lacks(lacking, tmp_path):
    report = run(Needy(), lacking, tmp_path, limit=1)
    assert report.skip_reasons == {"has no lidar": 2, "has no label": 1}
    assert str(report).endswith("(3 skipped: 2 have no lidar, 1 has no label)")
    assert "(1 done before, 3 skipped: 2 have" in str(run(Needy(), lacking, tmp_path, limit=1))


def test_frames_that_are_skipped_while_writing_are_grouped(lacking, tmp_path):
    example = f"such as {lacking[4].key}: The pose of frame 4 is unknown"
    expected = f"(4 skipped: 2 have no lidar, 2 could not be used, {example})"
    assert str(run(Reading(), lacking, tmp_path)).endswith(expected)


def test_frames_that_a_job_drops_without_a_reason_are_counted(labelled, tmp_path):
    assert "(3 skipped: 3 are not used by this format)" in str(run(Halving(), labelled, tmp_path))


def test_a_repeated_frame_is_named_as_such(labelled, tmp_path):
    report = ta.convert(labelled[[0, 0]], tmp_path, to="hdf5")
    assert report.skip_reasons == {"is selected more than once": 1}


def test_a_drive_skips_the_frames_between_its_sweeps(drive_folder, tmp_path):
    report = ta.convert(ta.open(drive_folder), tmp_path, to="semantic-kitti", limit=1)
    assert f"{report.skipped} are not among the frames chosen for a drive's" in str(report)


def test_a_bag_skips_frames_without_a_time(drive_folder, tmp_path):
    pytest.importorskip("rosbags")
    folder = shutil.copytree(drive_folder, tmp_path / "data")
    keys = ta.open(folder).select(camera="front_center", has=["image", "lidar"]).keys()[:2]
    file_of(folder, keys[0], "camera", ".json").unlink()
    report = ta.convert(ta.open(folder).select(key=keys), tmp_path / "out", to="mcap")
    assert report.skip_reasons == {"has no time": 1}


def test_a_report_without_reasons_keeps_its_positional_fields():
    assert str(ta.Report(Path("out"), 2, 0, 4, {})) == "2 frames in out (4 skipped)"
