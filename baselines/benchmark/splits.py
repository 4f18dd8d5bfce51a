"""The frames of a benchmark. A selection that would make the scores unfair is refused."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from baselines.card import Card
from baselines.selection import BlockSplit, ClassPresence, choose_split, having, scoring_split
from devkit.core.dataset import Dataset
from devkit.core.splits import EVERY_FRAME, beside
from devkit.errors import RequestError


@dataclass(frozen=True)
class BenchmarkSplits:
    """The test frames that a benchmark scores, and the validation frames that it fits on."""

    split: str
    fit_split: str
    test: Dataset
    validation: Dataset
    skipped: int
    """The number of frames in either split that lack a label, or an input of a network."""
    training_frames: int = 0
    """The number of test frames that the network was trained on, or that also validate."""

    @classmethod
    def choose(
        cls,
        dataset: Dataset,
        split: str,
        fit_split: str | None,
        cards: Sequence[Card],
        limit: int | None,
        allow_training_frames: bool,
    ) -> Self:
        """Select the frames of both splits that have a label and the inputs of all networks."""
        names = str(split), str(fit_split or beside(split, "val"))
        recorded = _common_split(dataset, cards, names)
        test = scoring_split(dataset, names[0], recorded)[1]
        validation = choose_split(dataset, names[1], names[1], recorded)[1]
        shared = sorted(set(test.keys()).intersection(validation.keys()))
        if shared and not (allow_training_frames and split == EVERY_FRAME):
            flag = ", or pass --allow-training-frames" if split == EVERY_FRAME else ""
            raise RequestError(
                f"{len(shared):,} frames, such as {shared[0]}, are both in {split!r}, to score, "
                f"and in {names[1]!r}, to fit on. Choose another --split or --fit-split{flag}."
            )
        needs = tuple(dict.fromkeys(["image", *(n for card in cards for n in card.needs), "label"]))
        usable = having(test, needs, names[0]), having(validation, needs, names[1])
        skipped = len(test) + len(validation) - sum(map(len, usable))
        test, validation = (frames[:limit] for frames in usable)
        return cls(*names, test, validation, skipped, len({*test.keys()} & {*validation.keys()}))

    @property
    def both(self) -> Dataset:
        """The validation frames, followed by the other test frames."""
        rows = dict.fromkeys([*self.validation.rows, *self.test.rows])
        return self.test.with_rows(np.array([*rows]))

    @property
    def nir_frames(self) -> int:
        """The number of frames whose NIR is used, which is 0 unless both splits have some."""
        counts = [len(frames.select(has="nir")) for frames in (self.test, self.validation)]
        return sum(counts) if all(counts) else 0

    def matched(self, card: Card, allow_other_classes: bool, allow_training_frames: bool) -> Self:
        """Relabel both splits with one network's classes, and check for its training frames."""
        both = [
            _in_network_classes(card, card.matched(frames, allow_other_classes=allow_other_classes))
            for frames in (self.test, self.validation)
        ]
        if not allow_training_frames:
            card.require_unseen(self.test)
            if trained := card.seen(self.validation):
                raise RequestError(
                    f"The checkpoint was trained on frames of {self.fit_split!r}, such as "
                    f"{min(trained)}, so stages fitted there would trust it too much. Choose "
                    "another --fit-split, or pass --allow-training-frames."
                )
        seen = {*card.seen(self.test), *self.validation.keys()}.intersection(self.test.keys())
        return replace(self, test=both[0], validation=both[1], training_frames=len(seen))

    def check_classes(self, score_classes: Sequence[str]) -> None:
        """Warn of scored classes without test pixels, and raise if a split has only one class."""
        ClassPresence.search(self.validation, self.fit_split).require_two(score_classes)
        ClassPresence.search(self.test, self.split).report(score_classes)


def _common_split(
    dataset: Dataset, cards: Sequence[Card], names: Sequence[str]
) -> BlockSplit | None:
    """Return the split that the runs recorded for this data, and raise if they disagree."""
    recorded = {split for card in cards if (split := card.split_for(dataset))}
    if len(recorded) > 1 and any(name in split.blocks for split in recorded for name in names):
        raise RequestError(
            "These runs recorded different splits of the data, since they were given different "
            "frames. Benchmark each alone, or train them on the same frames."
        )
    return next(iter(recorded), None)


def _in_network_classes(card: Card, frames: Dataset) -> Dataset:
    """Match the classes to a network's by name, and ignore the pixels of those that it lacks."""
    if frames.taxonomy.names == card.taxonomy.names:
        return frames
    by_name = {frames.taxonomy.name: {"*": "ignore"}}
    return frames.relabeled(replace(card.taxonomy, mapping=by_name))
