"""The frames that a benchmark fits on and scores, and what would make it unfair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from baselines.block_split import BlockSplit
from baselines.card import Card
from baselines.class_presence import ClassPresence
from baselines.selection import choose_split, having, scoring_split
from devkit.dataset import Dataset
from devkit.errors import RequestError
from devkit.splits import EVERY_FRAME, beside


@dataclass(frozen=True)
class Splits:
    split: str
    fit_split: str
    test: Dataset
    validation: Dataset
    skipped: int
    training_frames: int = 0
    """Test frames that the network was trained on, or that are validation frames too."""

    @classmethod
    def choose(
        cls,
        dataset: Dataset,
        split: str,
        fit_split: str | None,
        cards: Sequence[Card],
        limit: int | None,
        allow_training_frames: bool = False,
    ) -> Self:
        """The same frames for every network: those that all of them can read."""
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
        needs = tuple(dict.fromkeys(need for card in cards for need in (*card.needs, "label")))
        usable = having(test, needs, names[0]), having(validation, needs, names[1])
        skipped = len(test) + len(validation) - sum(map(len, usable))
        return cls(*names, usable[0][:limit], usable[1][:limit], skipped)

    @property
    def with_nir(self) -> bool:
        return all(frames.select(has="nir") for frames in (self.test, self.validation))

    def matched(self, card: Card, allow_other_classes: bool, allow_training_frames: bool) -> Self:
        """With one network's classes."""
        both = [
            _with_classes(card, card.matched(frames, allow_other_classes=allow_other_classes))
            for frames in (self.test, self.validation)
        ]
        if not allow_training_frames:
            card.require_unseen(self.test)
            self._require_unseen_validation(card)
        seen = {*card.seen(self.test), *self.validation.keys()}.intersection(self.test.keys())
        return replace(self, test=both[0], validation=both[1], training_frames=len(seen))

    def check_classes(self, score_classes: Sequence[str]) -> None:
        """Warn of scored classes without test pixels, and stop if a split has only one class."""
        ClassPresence.search(self.validation, self.fit_split).require_two(score_classes)
        ClassPresence.search(self.test, self.split).report(score_classes)

    def _require_unseen_validation(self, card: Card) -> None:
        if seen := card.seen(self.validation):
            raise RequestError(
                f"The checkpoint was trained on frames of {self.fit_split!r}, such as {min(seen)}, "
                "so stages fitted there would trust it too much. Choose another --fit-split, or "
                "pass --allow-training-frames."
            )


def _common_split(
    dataset: Dataset, cards: Sequence[Card], names: Sequence[str]
) -> BlockSplit | None:
    """The split that the runs recorded for this data. Where they differ, none is the right one."""
    recorded = {split for card in cards if (split := card.split_for(dataset))}
    if len(recorded) > 1 and any(name in split.blocks for split in recorded for name in names):
        raise RequestError(
            "These runs recorded different splits of the data, since they were given different "
            "frames. Benchmark each alone, or train them on the same frames."
        )
    return next(iter(recorded), None)


def _with_classes(card: Card, frames: Dataset) -> Dataset:
    """By name. A class that the network lacks has no probability, so its pixels are ignored."""
    if frames.taxonomy.names == card.taxonomy.names:
        return frames
    by_name = {frames.taxonomy.name: {"*": "ignore"}}
    return frames.relabeled(replace(card.taxonomy, mapping=by_name))
