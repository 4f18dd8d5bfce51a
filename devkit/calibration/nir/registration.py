"""The homography that several pairs of visible and NIR images have in common.

Each pair is registered by itself first, which shows whether the pairs agree. One homography is then
fitted to all of them, at rising resolutions. A `side` is that of a square with the area of the
images' overlap, in the pixels at which they are compared.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from devkit.arrays import Floats
from devkit.calibration.nir.fitting import Matches, mapped
from devkit.calibration.nir.keypoints import keypoint_homography
from devkit.calibration.nir.patches import EdgePair, ViewOverlap
from devkit.calibration.nir.pyramid import Pyramid
from devkit.errors import UndeterminedError
from devkit.geometry.window import Window
from devkit.reporting import progress_bar

_KEYPOINT_SEARCHES = (280, False), (560, False), (400, True)  # the side, and whether mirrored
_COARSE_SIDE, _VERIFYING_SIDE, _FINE_SIDES = 200, 400, (800, 1600)
_WIDE_REACH, _FINE_REACH = 8, 4
_MAX_ROUNDS = 4
_MIN_SUPPORT, _MIN_SHARE = 15, 0.3  # of one pair's matches; by chance about 2% fit
_MAX_REPETITION = 0.8
_MAX_DISAGREEING = 0.2  # of the pairs; a near object may fill a few of them
_MAX_UNCERTAINTY = 0.5  # pixels of the coarser camera, at a side of up to 800


class ImagePair(NamedTuple):
    """A visible and a NIR image of the same moment, both free of lens distortion."""

    vis: Pyramid
    nir: Pyramid

    def stretch(self) -> Floats:
        """Return the `vis_from_nir` that holds if both images show the same field of view."""
        return Window(*self.nir.size).resized(*self.vis.size).matrix

    def overlap(self, vis_from_nir: Floats | None) -> ViewOverlap | None:
        """Find the overlap under a homography, or return None if that is not plausible."""
        if vis_from_nir is None:
            return None
        return ViewOverlap.of(vis_from_nir, self.vis.size, self.nir.size)

    def edges(self, overlap: ViewOverlap, side: float) -> EdgePair:
        """Resample both images, and find their edges. Only very small images are enlarged."""
        return EdgePair.of(*self, overlap, min(side, max(overlap.finest_side, 240)))


@dataclass(frozen=True, eq=False)
class NirFit:
    """A registration, and the evidence for it."""

    vis_from_nir: Floats
    matches: dict[str, Matches]
    """The matches of each pair that was used."""
    left_out: dict[str, str]
    """The reason why each other pair was not used."""


class _PairFit(NamedTuple):
    overlap: ViewOverlap
    matches: Matches

    def disagreement(self, other: Floats) -> float:
        """Return how far another homography misses this pair in visible pixels, or 0 if it fits."""
        own, matches = self.overlap.vis_from_nir, self.matches
        offset = float(np.median(matches.distances(other)))
        # With parallax, the other homography may fit another depth of the same scene. It then fits
        # a part of the matches, or misses them by no more than they scatter.
        fits_a_part = 3 * matches.support(other) >= matches.support(own)
        return (
            0 if fits_a_part or offset < 1.5 * np.quantile(matches.distances(own), 0.9) else offset
        )


def register(pairs: Mapping[str, ImagePair]) -> NirFit:
    """Find the homography of two cameras from pairs of their images.

    Args:
        pairs: The pairs by name. All images of one camera have the same size.

    Returns:
        The registration.

    Raises:
        UndeterminedError: No pair can be matched, the pairs disagree, or their matches leave the
            homography uncertain.
    """
    fits = _fit_each(pairs)
    left_out = {name: "its images have too little in common" for name in pairs if name not in fits}
    overlap, disagreeing = _common_fit(fits)
    left_out |= {name: f"it fits {off:.1f} px from the others" for name, off in disagreeing.items()}
    matches = {name: fit.matches for name, fit in fits.items() if name not in disagreeing}
    used = {name: pairs[name] for name in matches}
    if all(p.edges(overlap, _COARSE_SIDE).repetition() > _MAX_REPETITION for p in used.values()):
        raise UndeterminedError(
            "The images show a pattern that repeats, so several registrations fit equally well. "
            "Use pairs of an irregular scene."
        )
    overlap, matches = _refined(used, overlap, matches)
    _require_certainty(Matches.joined([*matches.values()]), overlap)
    return NirFit(overlap.vis_from_nir / np.abs(overlap.vis_from_nir[2, 2]), matches, left_out)


def _require_certainty(matches: Matches, overlap: ViewOverlap) -> None:
    """Refuse a fit whose standard error over the overlap is too large."""
    everywhere, where_matched = (
        matches.uncertainty(overlap.vis_from_nir, points)
        for points in (overlap.points, matches.vis)
    )
    limit = _MAX_UNCERTAINTY * overlap.side / min(overlap.finest_side, _FINE_SIDES[0])
    # Far from the matches, their small common errors grow too, which no standard error shows.
    if everywhere > limit / (4 if everywhere > 5 * where_matched else 1):
        raise UndeterminedError(
            "Too little of the view could be matched, so the registration is uncertain elsewhere. "
            "Add sharp pairs that have detail in all parts of the image."
        )


def _fit_each(pairs: Mapping[str, ImagePair]) -> dict[str, _PairFit]:
    """Register each pair that allows it. A pair's result is the first guess for the next."""
    fits: dict[str, _PairFit] = {}
    known: list[Floats] = []
    with progress_bar("Matching the pairs", len(pairs)) as advance:
        for name, pair in pairs.items():
            tried = (_fit_pair(pair, guess) for guess in _guesses(pair, known))
            if fit := next(filter(None, tried), None):
                fits[name], known = fit, [fit.overlap.vis_from_nir]
            advance(1)
    if not fits:
        raise UndeterminedError(
            f"The visible and the NIR image could not be matched in {_listed([*pairs])}. They must "
            "show the same scene at the same moment, with sharp detail in more than one direction. "
            "Are they blank, dark or wrongly paired?"
        )
    for name in list(pairs)[: list(pairs).index(next(iter(fits)))]:  # these had no such guess
        if fit := _fit_pair(pairs[name], known[0]):
            fits[name] = fit
    return {name: fits[name] for name in pairs if name in fits}


def _guesses(pair: ImagePair, known: Sequence[Floats]) -> Iterator[Floats | None]:
    yield from known
    for side, mirrored in _KEYPOINT_SEARCHES:
        yield keypoint_homography(*pair, side, mirrored)
    yield pair.stretch()


def _fit_pair(pair: ImagePair, guess: Floats | None) -> _PairFit | None:
    """Improve a guess until it stops moving, and return the result if enough patches support it."""
    if (overlap := pair.overlap(guess)) is None:
        return None
    for side in _COARSE_SIDE, _VERIFYING_SIDE:
        for _ in range(_MAX_ROUNDS):
            matches = pair.edges(overlap, side).matches(_WIDE_REACH)
            better = pair.overlap(matches.consensus())
            if not better or matches.support(better.vis_from_nir) < 8:
                break
            moved, overlap = _distances(overlap, better).max(), better
            if moved < 3 * matches.tolerance:  # a part that was further off may have gone unmatched
                break
    is_supported = matches.support(overlap.vis_from_nir) >= max(
        _MIN_SUPPORT, _MIN_SHARE * len(matches)
    )
    return _PairFit(overlap, matches) if is_supported else None


def _distances(one: ViewOverlap, other: ViewOverlap) -> Floats:
    """Compute how far apart two homographies put the points of an overlap, in visible pixels."""
    moved = mapped(other.vis_from_nir @ np.linalg.inv(one.vis_from_nir), one.points)
    return np.asarray(np.linalg.norm(moved - one.points, axis=1))


def _common_fit(fits: Mapping[str, _PairFit]) -> tuple[ViewOverlap, dict[str, float]]:
    """Choose the fit that suits the most pairs, and find by how many pixels each other is off."""

    def disagreeing(overlap: ViewOverlap) -> dict[str, float]:
        offsets = {name: fit.disagreement(overlap.vis_from_nir) for name, fit in fits.items()}
        return {name: offset for name, offset in offsets.items() if offset}

    joined = Matches.joined([fit.matches for fit in fits.values()])
    best = min(
        (fit.overlap for fit in fits.values()),
        key=lambda overlap: (len(disagreeing(overlap)), -joined.support(overlap.vis_from_nir)),
    )
    if len(others := disagreeing(best)) >= _MAX_DISAGREEING * len(fits):
        raise UndeterminedError(
            f"The pairs disagree: the registration of {_listed([*others])} is up to "
            f"{max(others.values()):.1f} px from that of "
            f"{_listed([name for name in fits if name not in others])}. Did a camera move, are the "
            "cameras not synchronised, or are objects very near? Select pairs of one recording."
        )
    return best, others


def _refined(
    pairs: Mapping[str, ImagePair], overlap: ViewOverlap, matches: dict[str, Matches]
) -> tuple[ViewOverlap, dict[str, Matches]]:
    """Fit one homography to all pairs, at each resolution that makes it more certain."""
    first = next(iter(pairs.values()))

    def fitted(found: dict[str, Matches], start: ViewOverlap) -> tuple[ViewOverlap, float]:
        joined = Matches.joined([*found.values()])
        if joined.support(start.vis_from_nir) < _MIN_SUPPORT:
            return start, np.inf
        better = first.overlap(joined.refined(start.vis_from_nir)) or start
        return better, joined.uncertainty(better.vis_from_nir, better.points)

    overlap, uncertainty = fitted(matches, overlap)
    for side in _FINE_SIDES:
        finer = {name: p.edges(overlap, side).matches(_FINE_REACH) for name, p in pairs.items()}
        better, remaining = fitted(finer, overlap)
        if remaining > uncertainty:  # blur or noise has removed the detail of this size
            break
        overlap, matches, uncertainty = better, finer, remaining
        if overlap.finest_side < 1.5 * side:
            break
    return overlap, matches


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
