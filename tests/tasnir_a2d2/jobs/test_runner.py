import json
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest

import tasnir_a2d2 as ta
from tasnir_a2d2.jobs import run
from tasnir_a2d2.jobs.manifest import Ledger, Manifest
from tests.support import file_of
from tests.tasnir_a2d2.export.outputs import contents, manifest
from tests.tasnir_a2d2.jobs.toy import Images, Keys


@pytest.mark.parametrize("shard", ["3/2", "0/0", "-1/2", "1", "/2", "a/b", "", (0.5, 2)])
def test_a_wrong_shard_is_refused_before_anything_is_written(shard, labelled, tmp_path):
    with pytest.raises(ta.RequestError, match="A shard is I/N"):
        run(Keys(), labelled, tmp_path / "out", shard=shard)
    assert not (tmp_path / "out").exists()


def test_workers_and_a_scheduler_exclude_each_other(labelled, tmp_path):
    with pytest.raises(ta.RequestError, match="not both"):
        run(Keys(), labelled, tmp_path, workers=2, scheduler="tcp://127.0.0.1:0")


def test_an_array_of_processes_shares_a_folder(a2d2, labelled_folder, tmp_path):
    arguments = "convert", labelled_folder, "--to", "coco", "-o"
    a2d2(*arguments, tmp_path / "local")
    command = [sys.executable, "-m", "tasnir_a2d2", *arguments, tmp_path / "array", "--shard"]
    array = [subprocess.Popen([*command, f"{index}/3"]) for index in range(3)]
    assert [process.wait(120) for process in array] == [0, 0, 0]
    assert contents(tmp_path / "array") == contents(tmp_path / "local")


def test_shards_say_what_is_left_and_any_run_can_do_it(labelled, tmp_path):
    assert str(run(Keys(), labelled, tmp_path, shard="7/8")).endswith("(6 left to other shards)")
    assert run(Keys(), labelled, tmp_path, shard="0/3").awaited == 4
    assert not (tmp_path / "all.txt").exists()
    assert run(Keys(), labelled, tmp_path).resumed == 2
    assert (tmp_path / "all.txt").read_text().split() == labelled.keys()


def test_a_run_that_ends_spares_the_files_of_one_that_goes_on(labelled, tmp_path):
    run(Keys(), labelled, tmp_path)
    with Ledger(tmp_path, Manifest("keys", manifest(tmp_path)["settings"], ())):
        (staged := tmp_path / ".unfinished" / "theirs.part").touch()
        run(Keys(), labelled, tmp_path, shard="0/2")
        assert staged.exists()
    run(Keys(), labelled, tmp_path)
    assert not list(tmp_path.glob(".*"))


def test_only_what_changed_is_done_again(labelled_folder, tmp_path):
    folder, out = shutil.copytree(labelled_folder, tmp_path / "data"), tmp_path / "out"
    run(Keys(), ta.open(folder), out)
    (out / "0.txt").write_text("cut")
    os.utime(next(folder.rglob("*_label_frontleft_*.png")), (0, 0))
    assert run(Keys(), ta.open(folder), out).resumed == 4
    assert (out / "0.txt").read_text() == ta.open(folder)[0].key


def test_a_later_releases_folder_is_left_alone(labelled, tmp_path):
    run(Keys(), labelled, tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest(tmp_path) | {"version": 2}))
    with pytest.raises(ta.RequestError, match="later release"):
        run(Keys(), labelled, tmp_path)


def test_a_shard_awaits_the_others_changed_frames(labelled_folder, tmp_path):
    folder, out = shutil.copytree(labelled_folder, tmp_path / "data"), tmp_path / "out"
    run(Images(), ta.open(folder), out)
    first, second = (file_of(folder, key, "camera", ".png") for key in ta.open(folder).keys()[:2])
    shutil.copy(second, first)
    assert run(Images(), ta.open(folder), out, shard="1/2").awaited == 1
    assert not manifest(out)["complete"]
    assert not run(Images(), ta.open(folder), out, shard="0/2").awaited
    assert contents(out) == contents(run(Images(), ta.open(folder), tmp_path / "fresh").out)


def test_a_later_shard_keeps_the_failure_of_a_file_that_went_bad(labelled_folder, tmp_path):
    folder, out = shutil.copytree(labelled_folder, tmp_path / "data"), tmp_path / "out"
    key = ta.open(folder)[1].key
    run(Images(), ta.open(folder), out)
    whole = (path := file_of(folder, key, "camera", ".png")).read_bytes()
    path.write_bytes(b"")
    for _ in range(2):
        with pytest.raises(ta.FramesFailedError, match="earlier output is kept"):
            run(Images(), ta.open(folder), out, shard="1/2")
    assert not run(Images(), ta.open(folder), out, shard="0/2").awaited
    assert (manifest(out)["complete"], list(manifest(out)["failed"])) == (False, [key])
    path.write_bytes(whole)
    run(Images(), ta.open(folder), out, shard="1/2")
    assert manifest(out)["complete"]


def test_resuming_looks_at_each_frame_of_a_drive_a_few_times_only(drive_folder, tmp_path):
    def project(dataset):
        frames = dataset.select(camera="front_center")
        return ta.project(frames, tmp_path, kind="depth", accumulate=0.3, workers=1)

    written = project(ta.open(drive_folder)).written
    source = (dataset := ta.open(drive_folder)).source
    source.stamp, source.timestamps_us = Mock(wraps=source.stamp), Mock(wraps=source.timestamps_us)
    assert project(dataset).resumed == written > 20
    assert source.stamp.call_count <= len(dataset)
    assert sum(len(call.args[0]) for call in source.timestamps_us.mock_calls) < 3 * len(dataset)
