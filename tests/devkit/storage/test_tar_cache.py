import tarfile

import tasnir_a2d2 as ta


def test_a_flipped_bit_in_an_array_header_is_noticed(tmp_path, monkeypatch):
    """NumPy would stop reading early, and so never reach the zip file's own CRC."""
    monkeypatch.setenv("A2D2_CACHE", str(tmp_path / "cache"))
    with tarfile.open(path := tmp_path / "frames.tar", "w") as tar:
        for number in range(3000):
            tar.addfile(tarfile.TarInfo(f"20181107133258_camera_frontcenter_{number:09d}.png"))
    assert len(ta.open(path)) == 3000
    [cached] = (tmp_path / "cache/tars").iterdir()
    intact = cached.read_bytes()
    assert b"(3000,)" in intact
    cached.write_bytes(intact.replace(b"(3000,)", b"(2000,)"))
    assert len(ta.open(path)) == 3000
