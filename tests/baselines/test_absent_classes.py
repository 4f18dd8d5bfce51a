"""A named class without any pixel is reported, and a single class is neither learnt nor scored."""

import pytest

pytest.importorskip("torch")

import tasnir_a2d2 as ta
from baselines import selection
from tests.baselines.support import write_masks

IDS = ["train/0", "train/1", "val/0", "test/0", "test/1"]
ONLY_SOIL = (
    "The class plant has no pixel in the selected labels of {}: all pixels are soil or ignored"
)


@pytest.fixture
def split_frames(write_frames):
    return lambda ids=IDS, **options: ta.open(write_frames(ids, folders="{split}/", **options))


@pytest.fixture
def labels_read(monkeypatch):
    keys, label = [], ta.Sample.label
    monkeypatch.setattr(ta.Sample, "label", lambda s: keys.append(s.key) or label(s))
    return keys


def test_labels_that_lost_their_foreground_stop_every_command(split_frames, small, tmp_path):
    run = ta.train(split_frames(), tmp_path / "run", **small)
    network = ta.baselines.load_run(run, trust_model=True)
    frames = split_frames(plant=0)
    masks = write_masks(tmp_path / "masks", frames)
    for split, call in [
        ("train", lambda: ta.train(frames, tmp_path / "second", **small)),
        ("test", lambda: ta.evaluate(frames, network)),
        ("test", lambda: ta.evaluate(frames, predictions=masks)),
        ("val", lambda: ta.benchmark(frames, tmp_path / "out", checkpoint=network)),
    ]:
        with pytest.raises(ta.MissingError, match=ONLY_SOIL.format(split)):
            call()
    with pytest.raises(ta.MissingError, match=ONLY_SOIL.format("test")):
        ta.benchmark(split_frames(["val/0"]), tmp_path / "out", checkpoint=network)
    assert ta.evaluate(frames, predictions=masks, score_classes="soil").iou == {"soil": 100}


def test_other_absent_classes_get_one_short_warning(split_frames, small, tmp_path, caplog):
    frames = split_frames(classes=("soil", "plant", *"abcdefg"))
    run = ta.baselines.load_run(ta.train(frames, tmp_path / "run", **small), trust_model=True)
    ta.evaluate(frames, run)
    ta.evaluate(frames, run, score_classes="soil,plant")
    ta.benchmark(frames, tmp_path / "out", checkpoint=[run, run])
    assert caplog.messages == [
        f"The classes a, b, c, d, e and 2 more have no pixel in the selected labels of {split}."
        for split in ("train", "test", "test")
    ]


def test_validation_on_one_class_gives_no_score(split_frames, small, tmp_path, capsys):
    split_frames()
    run = ta.train(split_frames(["val/0"], plant=0), tmp_path / "run", validate_every=1, **small)
    assert run.card.validation_miou is None
    assert capsys.readouterr().err.count(ONLY_SOIL.format("val")) == 1


def test_the_search_reads_no_more_labels_than_it_must(
    split_frames, labels_read, monkeypatch, caplog
):
    def search(frames):
        labels_read.clear()
        selection.ClassPresence.search(frames, "train").report(frames.taxonomy.names)
        return len(labels_read)

    monkeypatch.setattr(selection, "_SEARCHED_PIXELS", 3 * 32 * 24)
    ids = [f"train/{number}" for number in range(40)]
    assert search(split_frames(ids)) == 1
    assert search(split_frames(ids, classes=("soil", "plant", "stone"))) == 3
    assert caplog.messages == [
        "The class stone has no pixel in a sample of 3 of the 40 labels of train."
    ]
    split_frames(ids, plant=0)
    assert search(split_frames(ids[-1:])) > 3  # a sample alone never stops a run
