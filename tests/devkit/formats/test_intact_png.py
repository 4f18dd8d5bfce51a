import cv2
import numpy as np
import pytest

import tasnir_a2d2 as ta
from devkit.formats.images import read_intact
from devkit.storage.folder import file_at


def test_every_changed_or_missing_byte_is_found(tmp_path):
    path = tmp_path / "a.png"
    intact = cv2.imencode(".png", np.eye(4, dtype=np.uint8))[1].tobytes()
    path.write_bytes(intact)
    assert read_intact(file_at(path)) == intact
    for place in range(8, len(intact) - 12):  # between the signature and the end marker
        flipped = intact[:place] + bytes([intact[place] ^ 1]) + intact[place + 1 :]
        for damaged in flipped, intact[:place], intact[:33] + intact[-12:]:
            path.write_bytes(damaged)
            with pytest.raises(ta.DataError, match=r"a\.png"):
                read_intact(file_at(path))
