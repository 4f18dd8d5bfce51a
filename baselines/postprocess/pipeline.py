"""The settings of the post-processing stages, and the combinations that the TAS-NIR paper reports.

A named pipeline is called a row, because it fills one row of the benchmark's table.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

from msgspec import Struct, structs

Index = Literal["ndvi", "evi"]
Band = Literal["vis", "nir", "ndvi", "evi"]
Method = Literal["histogram", "evidence"]
Temperature = Literal["none", "global", "local"]
Architecture = Literal["ranked", "published"]
NirInput = Literal["raw", "corrected", "flat"]
Histogram = tuple[NirInput, Index]

INDICES: tuple[Index, ...] = ("ndvi", "evi")
TEMPERATURES: tuple[Temperature, ...] = ("none", "global", "local")
NETWORK, BEST, CONTROL = "network", "best", "control"
PAPER_BETA = 0.75


class Fusion(Struct, frozen=True):
    """The settings for fusing a vegetation index with the class probabilities."""

    method: Method
    index: Index
    weight: float
    """The paper's beta for the method `histogram`, or the likelihood's exponent for `evidence`."""
    brightness: bool = False
    """Whether the likelihood is that of the index and the NIR brightness together."""
    prior: float = 0
    """The exponent of the class sizes, which corrects a network that favours rare classes."""


class Crf(Struct, frozen=True):
    """The settings of the dense CRF, which `dense_crf` describes.

    The defaults of `theta_alpha` and `theta_beta` are the paper's. The others are common values.
    """

    guide: tuple[Band, ...]
    """The bands of the guide image."""
    index_gain: float = 1
    """A factor on a vegetation index in the guide, so that it counts for more than colour."""
    theta_alpha: float = 10
    theta_beta: float = 13
    theta_gamma: float = 3
    appearance_weight: float = 10
    smoothness_weight: float = 3
    iterations: int = 5


class Pipeline(Struct, frozen=True):
    """The stages that follow the network, in their order. A stage that is None is left out."""

    temperature: Temperature = "local"
    fusion: Fusion | None = None
    crf: Crf | None = None
    nir: NirInput = "raw"
    """The NIR that the stages get: the `raw` image, the image `corrected` for its exposure and
    without its unusable pixels, or one `flat` grey for the control.
    """

    @property
    def uses_nir(self) -> bool:
        """Whether any stage reads the NIR image."""
        has_index = self.fusion or (self.crf and self.crf.guide != ("vis",))
        return bool(has_index) and self.nir != "flat"

    @property
    def needs_steady_exposure(self) -> bool:
        """Whether a change of the NIR camera's exposure would mislead a stage."""
        return self.uses_nir and self.nir == "raw"

    def setting(self, name: str) -> float:
        """Return the value of a numeric setting of the fusion or of the CRF."""
        return float(getattr(getattr(self, _stage_with(name)), name))

    def with_setting(self, name: str, value: float) -> Self:
        """Return a copy in which one setting of the fusion or of the CRF has a new value."""
        stage = _stage_with(name)
        changed = structs.replace(getattr(self, stage), **{name: value})
        return structs.replace(self, **{stage: changed})


def histograms_of(pipelines: Iterable[Pipeline]) -> list[Histogram]:
    """List the histograms that the fusions of these pipelines read."""
    return list(dict.fromkeys((each.nir, each.fusion.index) for each in pipelines if each.fusion))


def _stage_with(setting: str) -> str:
    return "fusion" if setting in Fusion.__struct_fields__ else "crf"


_NDVI, _EVI = (Fusion("histogram", index, PAPER_BETA) for index in INDICES)
PAPER_ROWS = {
    NETWORK: Pipeline("none"),
    "lts+ndvi": Pipeline(fusion=_NDVI),
    "lts+evi": Pipeline(fusion=_EVI),
    "lts+ndvi+crf-ndvi": Pipeline(fusion=_NDVI, crf=Crf(("ndvi",))),
    "lts+evi+crf-evi": Pipeline(fusion=_EVI, crf=Crf(("evi",))),
    "lts+crf-vis": Pipeline(crf=Crf(("vis",))),
}
"""The rows of the paper's Table II, in its order."""
ABLATION_ROWS = {
    "lts+crf-nir": Pipeline(crf=Crf(("nir",))),
    "crf-vis": Pipeline("none", crf=Crf(("vis",))),
}
"""Variants with fixed settings that the paper does not report."""


class RowDescription(NamedTuple):
    """What the report says about a row."""

    title: str
    sentence: str


ROW_DESCRIPTIONS = {
    name: RowDescription(*texts)
    for name, texts in {
        NETWORK: ("Network alone", "No post-processing is applied."),
        "lts+ndvi": ("NDVI histograms", "Each class's NDVI histogram is added to its probability."),
        "lts+evi": ("EVI histograms", "Each class's EVI histogram is added to its probability."),
        "lts+ndvi+crf-ndvi": ("NDVI histograms and CRF", "A CRF then follows the edges of NDVI."),
        "lts+evi+crf-evi": ("EVI histograms and CRF", "A CRF then follows the edges of EVI."),
        "lts+crf-vis": ("CRF on the image", "A CRF follows the image's edges, and uses no NIR."),
        "lts+crf-nir": ("CRF on NIR", "A CRF follows the edges of the NIR image."),
        "crf-vis": ("CRF without calibration", "The CRF on the image gets unscaled probabilities."),
        "lts+tuned-histogram": ("Tuned histograms", "The paper's index and weight are tuned."),
        "lts+tuned-crf": ("Tuned CRF on the image", "The CRF is tuned, and uses no NIR."),
        "lts+evidence": ("Evidence fusion", "Bayes' rule adds NIR, corrected for its exposure."),
        "lts+evidence+tuned-crf": (
            "Evidence fusion and CRF",
            "A tuned CRF then follows the edges of image and index.",
        ),
        CONTROL: ("Control without NIR", "Tuning and choice are repeated with a flat grey as NIR."),
        BEST: ("Best row", "It won the cross-validation, and needs no steady exposure."),
    }.items()
}


def group_of(row: str) -> str:
    """Return the group of a row in the report: `paper`, `ablation`, `tuned` or `best`."""
    groups = {"paper": PAPER_ROWS, "ablation": ABLATION_ROWS, BEST: [CONTROL, BEST]}
    return next((group for group, rows in groups.items() if row in rows), "tuned")
