"""Kernels work whatever the state of Numba's cache."""

import runpy

import numba
import pytest

KERNELS = ["tasnir_a2d2.synthetic.raycast", "baselines.postprocess.crf.simd"]


@pytest.fixture(params=KERNELS)
def define(request, tmp_path, monkeypatch):
    """Defines a kernel anew, as another process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (file := tmp_path / "doubling.py").write_text(
        f"from {request.param} import kernel\n@kernel\ndef doubled(x): return 2 * x"
    )
    return lambda: runpy.run_path(str(file), run_name=__name__)["doubled"]


def test_a_kernel_is_cached_and_a_damaged_cache_is_replaced(define, tmp_path):
    for pattern in None, "*.nbc", "*.nbi":
        for file in tmp_path.rglob(pattern) if pattern else ():
            file.write_bytes(file.read_bytes()[:-50])
        first, second = define(), define()
        assert first(21) == second(21) == 42
        assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)


def test_a_kernel_works_where_no_folder_can_be_written(define, tmp_path, monkeypatch):
    (blocked := tmp_path / "__pycache__").touch()  # unlike permissions, this stops root too
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(blocked))
    assert define()(21) == 42


def test_a_kernel_works_on_a_full_disk(define):
    resource = pytest.importorskip("resource")
    kernel, limits = define(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        result = kernel(21)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == 42
