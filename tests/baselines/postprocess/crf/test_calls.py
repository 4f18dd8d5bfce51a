"""What callers may pass, and from where."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from baselines.postprocess.crf import DenseCrf, dense_crf, lattice, mean_field
from devkit.errors import MissingError, RequestError
from tests.baselines.postprocess.crf.scenes import blocks
from tests.support import ROOT

PROBS, GUIDE = blocks(140, 31)


def spoiled(array, value):
    copy = array.astype(np.float64)
    copy[-1, -1, -1] = value
    return copy


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probs": spoiled(PROBS, np.nan)}, "NaN"),
        ({"probs": spoiled(PROBS, np.inf)}, "infinity"),
        ({"probs": spoiled(PROBS, -1e-9)}, "negative"),
        ({"probs": PROBS.transpose(1, 2, 0)}, r"needs \(K, 140, 31\)"),
        ({"probs": PROBS[0]}, "shape"),
        ({"probs": PROBS[None]}, "shape"),
        ({"probs": PROBS[:0]}, "empty"),
        ({"probs": None}, "real numbers"),
        ({"probs": [[1], [1, 2]]}, "not an array"),
        ({"guide": GUIDE.transpose(2, 0, 1)}, "channels last"),
        ({"guide": GUIDE[1:]}, "shape"),
        ({"guide": GUIDE.ravel()}, "shape"),
        ({"guide": GUIDE[..., :0]}, "empty"),
        ({"guide": spoiled(GUIDE, -np.inf)}, "0..255"),
        ({"guide": "image.png"}, "real numbers"),
        ({"guide": np.broadcast_to(0, (9000, 9000))}, "limit"),
        ({"guide": GUIDE / 127.5 - 1}, r"guide_range, such as \(-1, 1\)"),
        ({"guide": (GUIDE - 120) / 58}, "guide_range"),
        ({"guide": GUIDE / [1, 1, 255]}, "channel 2 stays close to 0"),
        ({"guide": (GUIDE * 16).astype(np.uint16)}, r"\(0, 4095\) for 12 bits"),
        ({"guide": GUIDE * 257}, r"\(0, 65535\) for 16"),
        ({"guide_range": (1, 1)}, "guide_range must"),
        ({"guide_range": 255}, "guide_range must"),
        ({"guide_range": (0, 1e-9)}, "magnitude"),
        ({"theta_alpha": 0}, "theta_alpha"),
        ({"theta_beta": np.nan}, "theta_beta"),
        ({"theta_gamma": "3"}, "theta_gamma"),
        ({"appearance_weight": -1}, "appearance_weight"),
        ({"smoothness_weight": np.inf}, "smoothness_weight"),
        ({"iterations": -1}, "iterations"),
        ({"iterations": 2.5}, "iterations"),
        ({"backend": "cuda"}, "numba, pydensecrf"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(RequestError, match=message):
        dense_crf(**{"probs": PROBS, "guide": GUIDE, **change})


def test_missing_extra_gives_the_install_line(monkeypatch):
    monkeypatch.delitem(sys.modules, "baselines.postprocess.crf.reference", raising=False)
    monkeypatch.setitem(sys.modules, "pydensecrf.densecrf", None)
    with pytest.raises(MissingError, match=r"\.\[pydensecrf\]"):
        dense_crf(PROBS, GUIDE, backend="pydensecrf")


def test_types_and_layouts_share_one_result_and_one_compilation():
    grey = GUIDE[..., 0]
    expected = dense_crf(PROBS, grey)
    for probs, guide in [
        (PROBS.astype(np.float64), grey.astype(np.uint8)),
        (np.asfortranarray(PROBS), np.asfortranarray(grey, np.float16)),
        (PROBS.astype(">f4"), grey.astype(">u2")[..., None]),
        (np.broadcast_to(PROBS, PROBS.shape), grey.astype(np.longdouble)),
        (PROBS.tolist(), grey.astype(int).tolist()),
    ]:
        result = dense_crf(probs, guide, np.float32(10), iterations=np.int8(5))
        assert_array_equal(result, expected)
    assert len(mean_field._update_band.signatures) == 1


@pytest.mark.parametrize(
    ("white", "dtype", "options"),
    [
        (255, np.uint8, {}),
        (1, np.float32, {}),
        (1, np.float16, {}),
        (65535, np.uint16, {}),
        (65535, ">u2", {}),
        (4095, np.uint16, {"guide_range": (0, 4095)}),
        (2, np.float32, {"guide_range": (-1, 1)}),
        (1, np.float32, {"theta_beta": 13 / 255}),
        (65535, np.uint16, {"theta_beta": 13 * 257}),
    ],
)
def test_a_thin_object_survives_on_any_scale(white, dtype, options):
    pole = np.zeros((40, 40), bool)
    pole[:, 18:23] = True
    probs = np.where([~pole, pole], 0.7, 0.3)
    assert not dense_crf(probs, np.zeros(pole.shape)).argmax(0).any()
    grey = np.where(pole, 0.7, 0.3) + np.random.default_rng(0).normal(0, 0.01, pole.shape)
    guide = (grey * white).astype(dtype)
    for result in dense_crf(probs, guide, **options), DenseCrf(guide, **options).refine(probs):
        assert_array_equal(result.argmax(0), pole)
    expected = dense_crf(probs, grey * 255, smoothness_weight=0, iterations=1)
    one_step = dense_crf(probs, guide, smoothness_weight=0, iterations=1, **options)
    np.testing.assert_allclose(one_step, expected, atol=0.01)


def test_a_dark_8_bit_image_is_not_scaled():
    dark = GUIDE // 40
    assert_array_equal(dense_crf(PROBS, dark), dense_crf(PROBS, dark, guide_range=(0, 255)))


def test_negative_zero_is_a_probability():
    assert_array_equal(dense_crf(spoiled(PROBS, -0.0), GUIDE), dense_crf(spoiled(PROBS, 0), GUIDE))


@pytest.mark.parametrize("iterations", [0, 2])
def test_inputs_stay_as_they_were(iterations):
    probs, guide = 2 * PROBS, spoiled(GUIDE, np.nan)
    result = dense_crf(probs, guide, iterations=iterations)
    assert_array_equal(probs, 2 * PROBS)
    assert_array_equal(guide, spoiled(GUIDE, np.nan))
    assert probs.flags.writeable
    assert not np.shares_memory(result, probs)


def test_kernels_are_built_once_for_many_calls(monkeypatch):
    calls = [(PROBS, 10, 3), (PROBS[:2], 0, 1), (PROBS[::-1], 4, 0)]
    expected = [dense_crf(probs, GUIDE, 10, 13, 3, *weights) for probs, *weights in calls]
    guide = GUIDE.copy()
    crf = DenseCrf(guide)
    guide[:] = 0
    crf.refine(PROBS)
    monkeypatch.delattr(mean_field, "build_lattice")
    for call, result in zip(calls, expected, strict=True):
        assert_array_equal(crf.refine(*call), result)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_thread_count_changes_no_bit(monkeypatch, count):
    expected = dense_crf(PROBS, GUIDE)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", count)
    monkeypatch.setattr(lattice, "_MIN_FLOATS_PER_THREAD", 1)
    assert_array_equal(dense_crf(PROBS, GUIDE), expected)


def test_callers_may_share_kernels_between_threads():
    expected = dense_crf(PROBS, GUIDE)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(DenseCrf(GUIDE).refine, [PROBS] * 3):
            assert_array_equal(result, expected)


def test_works_on_both_sides_of_a_fork():
    expected = dense_crf(PROBS, GUIDE)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(dense_crf, (PROBS, GUIDE)).get(60), expected)
    assert_array_equal(dense_crf(PROBS, GUIDE), expected)


def test_takes_torch_tensors_and_leaves_torch_alone():
    torch = pytest.importorskip("torch", reason="needs the baselines extra")
    probs, count = torch.from_numpy(PROBS) * 1, torch.get_num_threads()
    assert_array_equal(dense_crf(probs, torch.from_numpy(GUIDE)), dense_crf(PROBS, GUIDE))
    assert torch.get_num_threads() == count
    with pytest.raises(RequestError, match="detach"):
        dense_crf(probs.requires_grad_(), GUIDE)


def test_a_new_process_compiles_nothing_and_loads_no_torch():
    dense_crf(PROBS, GUIDE)
    script = """
import sys
from baselines.postprocess.crf import dense_crf
assert "numba" not in sys.modules
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    dense_crf([[[0.2, 0.9]], [[0.8, 0.1]]], [[[1, 2, 3, 4, 5]] * 2])
assert not compiled.buffer and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
