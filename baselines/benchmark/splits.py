"""The frames that a benchmark fits on and scores, and what would make it unfair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from baselines.card import Card
from baselines.selection import choose_split, having
from devkit.dataset import Dataset
from devkit.errors import RequestError
from devkit.splits import beside


@dataclass(frozen=True)
class Splits:
    split: str
    fit_split: str
    test: Dataset
    validation: Dataset
    skipped: int

    @classmethod
    def choose(
        cls,
        dataset: Dataset,
        split: str,
        fit_split: str | None,
        cards: Sequence[Card],
        limit: int | None,
    ) -> Self:
        """The same frames for every network: those that all of them can read."""
        names = str(split), str(fit_split or beside(split, "val"))
        test, validation = (choose_split(dataset, name, name)[1] for name in names)
        if shared := sorted(set(test.keys()).intersection(validation.keys())):
            raise RequestError(
                f"{len(shared):,} frames, such as {shared[0]}, are both in {split!r}, to score, "
                f"and in {names[1]!r}, to fit on. Choose another --split or --fit-split."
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
        return replace(self, test=both[0], validation=both[1])

    def _require_unseen_validation(self, card: Card) -> None:
        if seen := card.seen(self.validation):
            raise RequestError(
                f"The checkpoint was trained on frames of {self.fit_split!r}, such as {min(seen)}, "
                "so stages fitted there would trust it too much. Choose another --fit-split, or "
                "pass --allow-training-frames."
            )


def _with_classes(card: Card, frames: Dataset) -> Dataset:
    """By name. A class that the network lacks has no probability, so its pixels are ignored."""
    if frames.taxonomy.names == card.taxonomy.names:
        return frames
    by_name = {frames.taxonomy.name: {"*": "ignore"}}
    return frames.relabeled(replace(card.taxonomy, mapping=by_name))
