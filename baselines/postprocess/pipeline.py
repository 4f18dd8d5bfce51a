"""The settings of the post-processing stages, and the combinations that the TAS-NIR paper reports.

A named pipeline is called a row, because it fills one row of the benchmark's table. This module
needs no torch.
"""

from typing import Literal, Self

from msgspec import Struct, structs

Index = Literal["ndvi", "evi"]
Band = Literal["vis", "nir", "ndvi", "evi"]
Method = Literal["histogram", "evidence"]
Temperature = Literal["none", "global", "local"]

INDICES: tuple[Index, ...] = ("ndvi", "evi")
TEMPERATURES: tuple[Temperature, ...] = ("none", "global", "local")
NETWORK, BEST = "network", "best"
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

    @property
    def uses_nir(self) -> bool:
        """Whether any stage reads the NIR image."""
        return bool(self.fusion or (self.crf and self.crf.guide != ("vis",)))

    def setting(self, name: str) -> float:
        """Return the value of a numeric setting of the fusion or of the CRF."""
        return float(getattr(getattr(self, _stage_with(name)), name))

    def with_setting(self, name: str, value: float) -> Self:
        """Return a copy in which one setting of the fusion or of the CRF has a new value."""
        stage = _stage_with(name)
        changed = structs.replace(getattr(self, stage), **{name: value})
        return structs.replace(self, **{stage: changed})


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


def group_of(row: str) -> str:
    """Return the group of a row in the report: `paper`, `ablation`, `tuned` or `best`."""
    groups = {"paper": PAPER_ROWS, "ablation": ABLATION_ROWS, BEST: [BEST]}
    return next((group for group, rows in groups.items() if row in rows), "tuned")
