"""Folders without splits: `train` makes one, and the other commands use it."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

pytest.importorskip("torch")

import tasnir_a2d2 as ta
from baselines.selection import BlockSplit
from baselines.training.trainer import Trainer
from tests.baselines.support import TORCHRUN_ON_LOOPBACK

# Of 20 frames, 14 and 17 are the gaps.
TRAIN, VAL, TEST = ([f"all/{n}" for n in ids] for ids in (range(14), (15, 16), (18, 19)))


@pytest.fixture
def data(write_frames):
    return write_frames(range(20))


@pytest.fixture
def trained(data, small, tmp_path):
    return ta.train(ta.open(data), tmp_path / "run", **small).out


@pytest.fixture
def scored(trained, monkeypatch):
    """Gives the keys of the frames that `evaluate` passes to the network."""

    def keys_of(dataset, checkpoint=trained, **options):
        keys, pairs = [], ta.baselines.Run.pairs

        def noted(run, frames, workers):
            keys.extend(frames.keys())
            return pairs(run, frames, workers)

        with monkeypatch.context() as patch:
            patch.setattr(ta.baselines.Run, "pairs", noted)
            ta.evaluate(dataset, checkpoint, trust_model=True, **options)
        return keys

    return keys_of


def remove(data, *ids):
    for name in ids:
        for file in data.glob(f"{name}_*.png"):
            file.unlink()


def rename(data, new_names):
    before = data.rename(data.with_name("before"))
    data.mkdir()
    shutil.copy(before / "dataset.toml", data)
    for old, new in new_names.items():
        (data / str(new)).parent.mkdir(exist_ok=True)
        for kind in "rgb", "label":
            (before / f"{old}_{kind}.png").rename(data / f"{new}_{kind}.png")


def test_blocks_of_every_size_are_in_order_and_apart(write_frames):
    frames = ta.open(write_frames(range(120)))
    for count in range(3, 121):
        split = BlockSplit.of(frames[:count])
        train, val, test, gaps = (
            [int(key[4:]) for key in keys] for keys in (*split.blocks.values(), split.gaps)
        )
        assert sorted(train + val + test + gaps) == list(range(count))
        assert all(block == list(range(block[0], block[-1] + 1)) for block in (train, val, test))
        assert min(val[0] - train[-1], test[0] - val[-1]) > (count >= 10)
        assert len(train) >= (0.6 * count if count > 4 else count - 2)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([6] * 5, ["abc", "d", "e"]),
        ([10, 10, 10], ["ab", "c", "c"]),
        ([10, 10], ["a", "b", "b"]),
        ([2, 2, 30], ["abc", "c", "c"]),
    ],
)
def test_scenes_stay_whole_where_their_sizes_allow(write_frames, sizes, expected):
    ids = [f"{scene}/{n}" for scene, size in zip("abcde", sizes, strict=False) for n in range(size)]
    blocks = BlockSplit.of(ta.open(write_frames(ids))).blocks.values()
    assert ["".join(sorted({key[4] for key in keys})) for keys in blocks] == expected


def test_the_commands_share_the_split(a2d2, data, plug_in, tmp_path, caplog):
    run, masks = tmp_path / "run", tmp_path / "masks"
    printed = a2d2("train", data, "-o", run, "--steps", 1, "--model", f"{plug_in}:small").stdout
    assert "14 frames of train" in printed and "validation mIoU" in printed
    assert "14 train, 2 val, 2 test, and 2 unused" in caplog.text
    card = json.loads((run / "run.json").read_text())
    assert [card["frames"], card["block_split"]["test"]] == [TRAIN, TEST]

    network = data, "--checkpoint", run, "--trust-model"
    assert "2 frames of val" in a2d2("evaluate", *network, "--split", "val").stdout
    assert "2 frames of test" in (direct := a2d2("evaluate", *network).stdout)
    a2d2("predict", *network, "--split", "test", "-o", masks)
    assert sorted(file.stem for file in masks.rglob("*.png")) == ["18", "19"]
    assert a2d2("evaluate", data, "--predictions", masks).stdout == direct
    printed = a2d2("benchmark", *network, "-o", tmp_path / "results").stdout
    assert "2 frames of test, fitted on 2 of val" in printed and "training frames" not in printed
    assert "2 frames of test" in a2d2("evaluate", *network, "--stages", "best").stdout


def test_all_takes_every_frame_and_names_training_frames(a2d2, data, trained, plug_in, tmp_path):
    every, masks, results = (data, "--split", "all"), tmp_path / "masks", tmp_path / "results"
    options = "-o", tmp_path / "other", "--steps", 1, "--model", f"{plug_in}:small"
    assert "20 frames of all" in a2d2("train", *every, *options).stdout
    network = *every, "--checkpoint", trained, "--trust-model"
    assert "20 frames" in a2d2("predict", *network, "-o", masks).stdout
    assert "training frames (14)" in a2d2("evaluate", *every, "--predictions", masks).stdout
    for call, count in (["evaluate"], 14), (["benchmark", "-o", results], 16):
        assert "--allow-training-frames" in a2d2(*call, *network, status=2).stderr
        printed = a2d2(*call, *network, "--allow-training-frames").stdout
        assert "20 frames of all" in printed and f"training frames ({count})" in printed
    assert "training frames (16)" in (results / "report.html").read_text()
    unsplit = "--checkpoint", tmp_path / "other", "--trust-model", "-o", tmp_path / "none"
    assert "has no splits" in a2d2("benchmark", data, *unsplit, status=2).stderr


def test_a_copied_model_finds_its_split_in_packs(data, trained, scored, tmp_path):
    model, frames = shutil.copy(trained / "model.safetensors", tmp_path / "copy"), ta.open(data)
    for number, view in enumerate([frames, frames.resized(width=16, height=12)]):
        ta.convert(view, tmp_path / str(number), to="hdf5", workers=1)
        assert scored(ta.open(tmp_path / str(number)), model) == TEST


def test_added_and_removed_frames_move_no_block(data, write_frames, scored, caplog):
    write_frames(["3b", *range(20, 40)])
    remove(data, *range(3), 13, 19)
    frames = ta.open(data)
    assert scored(frames) == ["all/18"]
    assert "Left out: 21 " in caplog.text and "lacks 1 " in caplog.text
    assert scored(frames[-5:]) == frames[-5:].keys()
    assert scored(frames.select(key=VAL)) == VAL
    with pytest.raises(ta.RequestError, match="trained on 1 of these 1"):
        scored(frames[:1])
    remove(data, 18)
    with pytest.raises(ta.RequestError, match="Available: train, val, all"):
        scored(ta.open(data))


@pytest.mark.parametrize(
    "new_names",
    [
        {n: n + 5 for n in range(20)},
        {n: n + 5 * (n > 10) for n in range(20)},
        {n: f"drive/{n}" for n in range(20)},
        {n: 19 - n for n in range(20)},
    ],
)
def test_renamed_training_frames_are_never_held_out(data, scored, new_names):
    rename(data, new_names)
    with pytest.raises(ta.RequestError, match="frames were renamed"):
        scored(ta.open(data))


def test_another_folder_with_the_same_keys_is_scored_whole(write_frames, scored, tmp_path, caplog):
    other = write_frames(range(20), root=tmp_path / "other")
    for file in other.glob("*_rgb.png"):
        cv2.imwrite(str(file), 255 - cv2.imread(str(file)))
    assert len(scored(ta.open(other))) == 20
    assert "counts as other data" in caplog.text


def test_unlabelled_and_excluded_frames_are_in_no_block(write_frames, small, tmp_path):
    data = write_frames(range(9))
    for number in range(4, 9):
        (data / f"{number}_label.png").unlink()
    card = ta.train(ta.open(data), tmp_path / "run", exclude="all/3", **small).card
    assert card.block_split == BlockSplit(("all/0",), ("all/1",), ("all/2",))
    found = ta.benchmark(
        ta.open(data), tmp_path / "out", checkpoint=tmp_path / "run", trust_model=True
    )
    assert found.results[0].frames.test == 1


def test_two_frames_are_trained_on_and_not_scored(write_frames, small, tmp_path, caplog):
    frames = ta.open(write_frames(range(2)))
    run = ta.train(frames, tmp_path / "run", **small)
    assert len(run.card.frames) == 2 and "too few frames" in caplog.text
    with pytest.raises(ta.RequestError, match="trained on 2 of these 2"):
        ta.evaluate(frames, run, trust_model=True)


@pytest.mark.parametrize(("split", "frames"), [(None, 14), ("all", 20)])
def test_a_stopped_run_keeps_its_split(
    data, write_frames, small, tmp_path, monkeypatch, split, frames
):
    """A run on `all` is what release 0.1.0 started on such a folder."""

    def stop_at_step_1(trainer, batch, train_step=Trainer.train_step):
        if trainer.step == 1:
            raise KeyboardInterrupt
        return train_step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", stop_at_step_1)
        ta.train(ta.open(data), tmp_path / "run", split=split, save_every=1, **small)
    write_frames(range(20, 30) if split is None else ())
    card = ta.train(ta.open(data), tmp_path / "run", **small).card
    assert (card.step, len(card.frames)) == (2, frames)


def test_a_finished_run_is_not_taken_for_one_on_more_frames(write_frames, trained, small):
    with pytest.raises(ta.RequestError, match="other settings or data"):
        ta.train(ta.open(write_frames(range(30))), trained, **small)


def test_runs_are_compared_only_on_one_split(data, trained, small, tmp_path):
    def compare(frames, name, **options):
        runs = [trained, ta.train(frames, tmp_path / name, **small, **options).out]
        return ta.benchmark(ta.open(data), tmp_path / "out", checkpoint=runs, trust_model=True)

    assert len(compare(ta.open(data), "same", seed=1, limit=3).results) == 2
    with pytest.raises(ta.RequestError, match="different splits"):
        compare(ta.open(data)[:15], "fewer")


def test_a_split_file_is_taken_as_it_is(data, scored, small, tmp_path):
    (file := tmp_path / "own.toml").write_text(f"train.keys = {TRAIN[:4]}\ntest.keys = {VAL}")
    chosen = ta.open(data).select(split=f"{file}/train")
    assert len(ta.train(chosen, tmp_path / "own", **small).card.frames) == 4
    assert scored(ta.open(data), split=f"{file}/test") == VAL


def test_frames_that_no_list_names_must_be_asked_for(write_frames, small, tmp_path):
    frames = ta.open(write_frames(["other/0", "other/1", "other/2"], folders="{split}/"))
    with pytest.raises(ta.RequestError, match="Available: other"):
        ta.train(frames, tmp_path / "run", **small)
    assert len(ta.train(frames, tmp_path / "run", split="other", **small).card.frames) == 3


def test_torchrun_makes_one_split_and_says_so_once(write_frames, plug_in, tmp_path):
    data = write_frames(range(20), classes=("soil", "plant", "stone"))
    command = [Path(sys.executable).with_name("a2d2"), "train", data, "-o", tmp_path / "run"]
    command += ["--model", f"{plug_in}:small", "--steps", "1", "--device", "cpu"]
    result = subprocess.run(
        [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, *command],
        env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        timeout=300,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("has no splits") == result.stderr.count("stone has no pixel") == 1
    assert json.loads((tmp_path / "run/run.json").read_text())["frames"] == TRAIN
