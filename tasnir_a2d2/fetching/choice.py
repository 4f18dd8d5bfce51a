"""The files of a selection."""

from dataclasses import dataclass

from devkit import splits
from devkit.a2d2.index import CAMERAS
from devkit.a2d2.scope import Scope, scenes_in
from devkit.arrays import Bools
from devkit.catalog import modality_bits
from devkit.dataset import Dataset
from devkit.errors import MissingError, RequestError, unknown
from devkit.storage.bucket import Bucket
from tasnir_a2d2.fetching.plan import Wanted
from tasnir_a2d2.fetching.survey import DRIVE_ROOTS, LABELLED_ROOTS, Survey, within
from tasnir_a2d2.progress import progress_bar

SUBSETS = {"labelled": LABELLED_ROOTS, "boxes": LABELLED_ROOTS, "drives": DRIVE_ROOTS}
_FOLDERS = {"label": "label", "instances": "instance", "lidar": "lidar", "boxes": "label3d"}
MODALITIES = ("image", *_FOLDERS, "bus")


@dataclass(frozen=True)
class Choice:
    subset: str | None = None
    scenes: tuple[str, ...] = ()
    cameras: tuple[str, ...] = ()
    modalities: tuple[str, ...] = ()
    split: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.subset not in (None, *SUBSETS):
            raise unknown("subset", self.subset, SUBSETS)
        for name in set(self.cameras).difference(CAMERAS):
            raise unknown("camera", name, CAMERAS)
        for name in set(self.modalities).difference(MODALITIES):
            raise unknown("modality", name, MODALITIES)
        if self.limit is not None and self.limit < 1:
            raise RequestError(f"limit must be at least 1, not {self.limit}.")

    @property
    def roots(self) -> tuple[str, ...]:
        if self.subset is None and self.scenes:
            return *LABELLED_ROOTS, *DRIVE_ROOTS
        return SUBSETS[self.subset or "labelled"]

    @property
    def wanted(self) -> tuple[str, ...]:
        return self.modalities or MODALITIES

    def survey(self, bucket: Bucket, scene: str) -> Survey | None:
        needed = {*self.wanted, "boxes"} if self.subset == "boxes" else self.wanted
        unneeded = tuple(f"/{folder}/" for name, folder in _FOLDERS.items() if name not in needed)
        scope = Scope([scene], self.cameras or None)
        return Survey.of(
            bucket, self.roots, lambda f: 0 if f.lower().endswith(unneeded) else scope(f)
        )

    def among(self, frames: Dataset) -> Dataset:
        """Those that are chosen, and have any of the wanted modalities."""
        keep: Bools = frames.source.catalog.modalities & modality_bits(self.wanted) != 0
        if self.split is not None:  # `select` would object to a scene that is not in the split
            scheme, name = splits.scheme_and_name(self.split)
            if name not in (masks := splits.selectable(frames.source, scheme)):
                raise unknown("split", self.split, masks)
            keep &= masks[name]
        cameras = set(self.cameras or CAMERAS).intersection(frames.cameras)
        return frames[keep].select(camera=cameras, has=["boxes"] if self.subset == "boxes" else ())


def chosen_files(bucket: Bucket, choice: Choice) -> Wanted:
    """Scene by scene, so that a limit ends the listing early."""
    scenes = scenes_in(within(bucket, choice.roots))
    for name in set(choice.scenes).difference(scenes):
        raise unknown("scene", name, scenes)
    scenes, wanted = sorted(set(choice.scenes or scenes)), Wanted()
    with progress_bar("Listing scenes", len(scenes)) as advance:
        for scene in scenes:
            if wanted.frames != choice.limit and (survey := choice.survey(bucket, scene)):
                _add(wanted, survey, choice)
            advance(1)
    if not wanted.frames:
        raise MissingError(f"{bucket} has no frame that meets all of this selection.")
    return wanted


def _add(wanted: Wanted, survey: Survey, choice: Choice) -> None:
    frames = choice.among(survey.frames)[: choice.limit and choice.limit - wanted.frames]
    # The camera's JSON has the frame's time and the names of the lidars.
    parts = () if set(choice.wanted) == {"bus"} else (*choice.wanted, "info")
    wanted.frames += len(frames)
    wanted.add(survey.essentials())
    wanted.add(entry for row in frames.rows.tolist() for entry in survey.files(row, parts))
    if "bus" in choice.wanted:
        wanted.add(entry for scene in frames.scenes for entry in survey.bus(scene))
