import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tasnir_a2d2 as ta


class Maker:
    """Writes small folders whose pixels the tests know."""

    def __init__(self, root):
        self.root = root
        root.mkdir()
        random = np.random.default_rng(0)
        self.rgb = random.integers(0, 256, (24, 32, 3), np.uint8)
        self.nir = random.integers(0, 256, (24, 32), np.uint8)
        self.ids = np.repeat(np.uint8([0, 2, 1, 2]), 6 * 32).reshape(24, 32)

    def write(self, path, content, **options):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            content = Image.fromarray(content)
        if isinstance(content, Image.Image):
            content.save(file, **options)
        else:
            file.write_bytes(content.encode() if isinstance(content, str) else content)

    def frames(self, image, nir=None, label=None, splits=("val",), ids=("1", "2")):
        for pattern, pixels in [(image, self.rgb), (nir, self.nir), (label, self.ids)]:
            for split, id_ in ((split, id_) for split in splits for id_ in ids if pattern):
                self.write(pattern.format(split=split, id=id_), pixels)

    def open(self, **options):
        return ta.open(self.root, **options)

    def error(self, read=lambda dataset: None, **options):
        """Give the error's text. If it suggests a dataset.toml, that must open the folder."""
        with pytest.raises(ta.Error) as caught:
            read(self.open(**options))
        if "Save this as" in (message := str(caught.value)):
            with tempfile.TemporaryDirectory() as scratch:
                copy = shutil.copytree(self.root, Path(scratch, "copy"))
                (copy / "dataset.toml").write_text(message.partition("\n\n")[2])
                assert len(ta.open(copy))
        return message

    def unread(self, **options):
        """Give the number of unread files for each reason, by the path of its example."""
        found = self.open(**options).unread
        return {files.example.removeprefix(f"{self.root}/"): files.count for files in found}

    def follow(self, message):
        """Save the dataset.toml that an error prints."""
        self.write("dataset.toml", message.partition("\n\n")[2])
        return self.open()


@pytest.fixture
def folder(tmp_path):
    return Maker(tmp_path / "my données")
