"""How a job went."""

from dataclasses import dataclass
from pathlib import Path

from devkit.errors import Error

_LISTED = 20


@dataclass(frozen=True)
class Report:
    """How many frames a job wrote, skipped and failed on."""

    out: Path
    written: int
    """Frames in the output, of which an earlier run had finished `resumed`."""
    resumed: int
    skipped: int
    """Frames that lack what the job needs."""
    failed: dict[str, str]
    """The cause by key."""
    awaited: int = 0
    """Frames that other shards have yet to do. Until then the output is not complete."""

    def __str__(self) -> str:
        counts = {"done before": self.resumed, "skipped": self.skipped, "failed": len(self.failed)}
        counts["left to other shards"] = self.awaited
        details = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        frames = f"{self.written:,} frame{'s' * (self.written != 1)} in {self.out}"
        return f"{frames} ({details})" if details else frames


class FramesFailedError(Error):
    """Some frames failed. All others were finished, and `report` lists both."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        failed = self.report.failed
        lines = [f"  {key}: {cause}" for key, cause in list(failed.items())[:_LISTED]]
        if len(failed) > _LISTED:
            lines.append(f"  ... manifest.json lists all {len(failed):,}")
        advice = (
            "Mend or restore the files and run the same command again; finished frames are kept. "
            "To write only what the source has now, choose a new folder."
        )
        return "\n".join([f"{len(failed):,} failed:", *lines, advice])
