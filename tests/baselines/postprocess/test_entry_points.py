"""Every way to apply fitted stages gives the same labels."""

import runpy
import shutil

import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from baselines.read_ahead import ReadAhead
from tests.support import ROOT


@pytest.fixture(scope="module")
def label(outcome, run):
    network = ta.baselines.load_run(run)
    stages = ta.baselines.load_stages(network)
    return lambda sample: stages.labels(sample, network.logits(sample))


def mask_in(out, key):
    return cv2.imread(f"{out}/masks/{key}.png", cv2.IMREAD_GRAYSCALE)


def test_a_data_set_arrays_and_a_single_image(a2d2, field, field_folder, run, label, tmp_path):
    expected = label(sample := field["test/001"])
    assert (label(ta.Sample.from_arrays(sample.image(), sample.nir())) == expected).all()
    image = shutil.copy(field_folder / "test/001_rgb.png", tmp_path / "my photo.PNG")
    call = "predict", image, "--checkpoint", run, "--stages", "best", "-o", tmp_path / "out"
    assert "need NIR" in a2d2(*call, status=1).stderr
    a2d2(*call, "--nir", field_folder / "test/001_nir.png")
    assert (mask_in(tmp_path / "out", "all/my photo") == expected).all()


def test_the_plain_network_at_another_size(field, run):
    network, large = ta.baselines.load_run(run), field[0].resized(width=96, height=64).image()
    sample = ta.Sample.from_arrays(large)
    assert (network.labels_of(large) == network.logits(sample).argmax(0)).all()


def test_a_pair_of_videos(a2d2, field, run, label, tmp_path):
    av = pytest.importorskip("av")
    for name in "image", "nir":
        codec = cv2.VideoWriter_fourcc(*"FFV1")  # it is lossless
        video = cv2.VideoWriter(str(tmp_path / f"{name}.mkv"), codec, 10, (48, 32))
        for pixels in (getattr(sample, name)() for sample in field):
            video.write(pixels[..., ::-1] if name == "image" else np.dstack([pixels] * 3))
        video.release()
    options = "--nir", tmp_path / "nir.mkv", "--stages", "best", "-o", tmp_path / "out"
    a2d2("predict", tmp_path / "image.mkv", "--checkpoint", run, *options)
    for number, sample in enumerate(field):
        assert (mask_in(tmp_path / "out", f"all/{number:06}") == label(sample)).all()
    with av.open(tmp_path / "out/overlays.mp4") as overlays:
        assert (overlays.streams[0].frames, overlays.streams[0].average_rate) == (len(field), 10)
    frames, reader = ta.open(tmp_path / "image.mkv"), ReadAhead(("image",), 4)
    for position in [*range(len(field)), 1, 9]:
        assert (reader.sample(frames, position).image() == field[position].image()).all()


def test_a_file_that_is_no_video(tmp_path):
    (tmp_path / "drive.mp4").write_text("not a video")
    with pytest.raises(ta.DataError, match=r"drive\.mp4: cannot be read as a video"):
        ta.open(tmp_path / "drive.mp4")


def test_an_export_takes_the_stages_of_its_run(field, field_folder, run, label, tmp_path, capsys):
    ta.export_model(run, file := tmp_path / "model.onnx")
    network, sample = ta.baselines.load_run(file), field["test/000"]
    found = ta.baselines.load_stages(network).labels(sample, network.logits(sample))
    assert (found == label(sample)).mean() > 0.999
    capsys.readouterr()
    runpy.run_path(str(ROOT / "examples/fuse_a_stream.py"))["main"](file, field_folder)
    assert capsys.readouterr().out.count("soil") == len(field)
