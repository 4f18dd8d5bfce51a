"""Frames whose logits wait on disk, so that the network sees each image once."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import gettempdir
from typing import IO, Any

import numpy as np
import torch

from baselines.stages.frame import Frame
from devkit.sample import Sample
from devkit.writing import writing

_LOWEST = -1000.0  # float16 holds it, and the softmax makes nothing of it at any temperature


class Spill(Sequence[Frame]):
    """Stores each logit's gap to its pixel's highest in 16 bits, which keeps the best class."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._entries: list[tuple[Sample, int]] = []

    def append(self, frame: Frame) -> None:
        gaps = torch.from_numpy(frame.logits - frame.logits.max(0)).clamp_(min=_LOWEST).half()
        with writing(Path(gettempdir())):
            self._entries.append((frame.sample, self._file.seek(0, 2)))
            np.save(self._file, gaps.numpy())

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, place: Any) -> Any:
        sample, offset = self._entries[place]
        self._file.seek(offset)
        return Frame(sample, torch.from_numpy(np.load(self._file)).float().numpy())
