"""Notice named classes that have no labelled pixel.

If labels lose their foreground when they are read, a prediction of all background scores 100 mIoU.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from devkit.arrays import Bools
from devkit.dataset import Dataset
from devkit.errors import MissingError
from devkit.taxonomy import Taxonomy

_SEARCHED_PIXELS = 1_000_000_000  # about 430 labels of A2D2
_NAMES_SHOWN = 5


@dataclass(frozen=True, eq=False)
class ClassPresence:
    """Which classes the labels of a split show."""

    taxonomy: Taxonomy
    present: Bools
    """(K,) by id."""
    labels: str
    """The labels that were read, in words: `the selected labels of test`."""

    @classmethod
    def search(cls, frames: Dataset, split: str) -> Self:
        """Read labels in a fixed random order until every class has turned up.

        A large split is not read to its end for a rare class, once two classes have turned up.
        """
        seen, pixels, labels = np.zeros(256, bool), 0, f"the selected labels of {split}"
        present = seen[: len(frames.taxonomy)]
        for count, sample in enumerate(frames[np.random.default_rng(0).permutation(len(frames))]):
            if present.all():
                break
            if pixels >= _SEARCHED_PIXELS and present.sum() > 1:
                labels = f"a sample of {count:,} of the {len(frames):,} labels of {split}"
                break
            label = sample.label()
            seen[label] = True
            pixels += label.size
        return cls(frames.taxonomy, present, labels)

    def require_two(self, named: Sequence[str]) -> None:
        """Stop if one of the named classes is absent, and at most one class is present."""
        if self._absent(named) and self.present.sum() < 2:
            rest = [self.taxonomy.names[id_] for id_ in np.flatnonzero(self.present)]
            raise MissingError(
                f"{self._described(named)}: all pixels are {' or '.join([*rest, 'ignored'])}. "
                "Check that the classes match the values in the label files, or select more frames."
            )

    def report(self, named: Sequence[str]) -> None:
        """Stop as `require_two` does, or else warn of the named classes that are absent."""
        self.require_two(named)
        if self._absent(named):
            logging.getLogger("tasnir_a2d2").warning(f"{self._described(named)}.")

    def _absent(self, named: Sequence[str]) -> list[str]:
        return [name for name in named if not self.present[self.taxonomy.index(name)]]

    def _described(self, named: Sequence[str]) -> str:
        absent = self._absent(named)
        more = f" and {len(absent) - _NAMES_SHOWN} more" if len(absent) > _NAMES_SHOWN else ""
        names = ", ".join(absent[:_NAMES_SHOWN]) + more
        subject = f"The class {names} has" if len(absent) == 1 else f"The classes {names} have"
        return f"{subject} no pixel in {self.labels}"
