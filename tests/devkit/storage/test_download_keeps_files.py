import pytest

import tasnir_a2d2 as ta


def test_a_file_that_appears_during_the_download_is_kept(mirror, s3, tmp_path):
    def save_own_calibration(path, start):
        if path.endswith("cams_lidars.json"):
            (tmp_path / "cams_lidars.json").write_text("refined")

    s3.fault = save_own_calibration
    with pytest.raises(ta.Error, match=r"cams_lidars\.json: differs from the source and is kept"):
        ta.download(tmp_path, limit=1)
    assert (tmp_path / "cams_lidars.json").read_text() == "refined"
