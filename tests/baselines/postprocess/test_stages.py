import json
import pickle
import shutil

import numpy as np
import pytest

import tasnir_a2d2 as ta


@pytest.fixture(scope="module")
def loaded(outcome, run):
    network = ta.baselines.load_run(run)
    return network, ta.baselines.load_stages(network)


def test_a_file_of_format_1_opens(field, run_copy):
    """Written here by hand, so that a change of the format fails."""
    from safetensors.numpy import save_file

    network = ta.baselines.load_run(run_copy)
    counts = np.zeros((3, 16, 640), np.int64)
    counts[2] = 1  # an even histogram for the last class, and none for the others
    shapes = {"on_logits.weight": (8, 3, 5, 5), "on_logits.bias": (8,), "on_image.bias": (1,)}
    tensors = {
        n: np.zeros(s, "f4") for n, s in (shapes | {"on_image.weight": (1, 3, 5, 5)}).items()
    }
    tensors |= {"overall": np.array(2, "f4"), "ndvi": counts, "evi": counts.copy()}
    row = {"temperature": "local", "fusion": {"method": "histogram", "index": "ndvi", "weight": 16}}
    header = {"checkpoint": network.digest, "frames": [], "rows": {"best": row}}

    def stages(version):
        metadata = {"tasnir_a2d2_stages": json.dumps({"format_version": version, **header})}
        save_file(tensors, run_copy / f"stages-{network.digest}.safetensors", metadata)
        return ta.baselines.load_stages(network)

    logits = np.broadcast_to(2 * np.log([0.5, 0.3, 0.2])[:, None, None], (3, 32, 48))
    assert stages(1).probabilities(field[0], logits)[:, 5, 5] == pytest.approx([0.25, 0.15, 0.6])
    with pytest.raises(ta.DataError, match="format version 3"):
        stages(3)


def test_stages_belong_to_their_weights(outcome, field, train_tiny, tmp_path):
    other = ta.baselines.load_run(train_tiny(field, tmp_path))
    with pytest.raises(ta.MissingError, match="no stages fitted for the weights"):
        ta.evaluate(field, other, stages_from=outcome.out)
    [file] = outcome.out.glob("stages-*")
    renamed = shutil.copy(file, tmp_path / f"stages-{other.digest}.safetensors")
    with pytest.raises(ta.DataError, match="other weights"):
        ta.evaluate(field, other, stages="best")
    for content in (file.read_bytes()[:-100], pickle.dumps({}), b""):
        renamed.write_bytes(content)
        with pytest.raises(ta.DataError, match=renamed.name):
            ta.evaluate(field, other, stages="best")


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        (np.full((3, 32, 48), np.nan), "NaN"),
        (np.zeros((32, 48, 3)), r"shape \(K, 32, 48\)"),
        (np.zeros((4, 32, 48)), "for 3 classes"),
        (np.full((3, 32, 48), -np.inf), "infinity"),
        ((np.zeros((3, 32, 48)), np.zeros(3)), "one array, not a tuple"),
    ],
)
def test_bad_logits(loaded, field, logits, message):
    with pytest.raises(ta.RequestError, match=message):
        loaded[1].labels(field[0], logits)


def test_the_logarithm_of_a_probability_of_zero(loaded, field):
    truth = field[0].label() % 3
    logits = np.where(np.arange(3)[:, None, None] == truth, 0, -np.inf)
    assert (loaded[1].probabilities(field[0], logits, "network").argmax(0) == truth).all()


@pytest.mark.parametrize("size", [(45, 30), (32, 32)])
def test_logits_of_the_stored_frame_fit_any_size(loaded, field, size):
    logits = np.zeros((3, 32, 48))
    logits[1, 16:] = 1
    labels = loaded[1].labels(field[0].resized(width=size[0], height=size[1]), logits, "network")
    assert (labels == (np.arange(size[1]) >= size[1] / 2)[:, None]).all()


def test_the_stages_of_a_run_need_the_loaded_run(outcome):
    with pytest.raises(ta.MissingError, match=r"load_stages\(load_run"):
        ta.baselines.load_stages(outcome.out)


def test_what_the_stages_refuse(loaded, field, write_field, tmp_path):
    network, _ = loaded
    with pytest.raises(ta.RequestError, match="stages were fitted on 4"):
        ta.evaluate(field, network, stages="best", split="val")
    with pytest.raises(ta.RequestError, match="Available: network"):
        ta.evaluate(field, network, stages="finest")
    with pytest.raises(ta.MissingError, match="need NIR"):
        ta.evaluate(ta.open(write_field(tmp_path, nir=False)), network, stages="best")


def test_a_frame_is_not_scored_with_its_own_counts(loaded, field):
    from baselines.benchmark.fit import without_frame
    from baselines.postprocess.frame import FrameImages

    stages = loaded[1]
    rest = without_frame(stages, FrameImages(field["val/000"]), [("raw", "ndvi")]).counts["ndvi"]
    assert (stages.counts["ndvi"].sum(), rest.sum()) == (4 * 31 * 48, 3 * 31 * 48)


def test_stages_travel_to_workers(loaded, field):
    from baselines.postprocess.staged_run import StagedRun

    staged = StagedRun(loaded[0], "best", None)
    assert (pickle.loads(pickle.dumps(staged)).labels(field[0]) == staged.labels(field[0])).all()


@pytest.mark.parametrize("is_small", [False, True])
def test_a_quick_trial_leaves_a_full_fit_in_place(
    outcome, field, run_copy, tmp_path, capsys, is_small
):
    [full] = outcome.out.glob("stages-*")
    shutil.copy(full, run_copy)
    frames, limit = (field.resized(width=24, height=16), None) if is_small else (field, 2)
    ta.benchmark(frames, tmp_path / "trial", checkpoint=run_copy, limit=limit)
    assert (run_copy / full.name).read_bytes() == full.read_bytes()
    assert "--stages-from" in capsys.readouterr().err
