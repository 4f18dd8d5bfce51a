"""MP4 files that browsers play: H.264 in 4:2:0, with the index first."""

from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

from devkit.arrays import UInt8s
from devkit.errors import needs_extra
from tasnir_a2d2.draw.canvas import fitted

_LOOK_AHEAD = 12


def write_video(pictures: Iterable[UInt8s], path: Path, rate: int) -> None:
    """The video has the size of the largest of its first pictures; each is fitted into that."""
    with needs_extra("viz-headless"):
        import av

    rest = iter(pictures)
    first = list(islice(rest, _LOOK_AHEAD))
    height, width = (max(p.shape[axis] + 1 for p in first) // 2 * 2 for axis in (0, 1))
    with av.open(str(path), "w", "mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", rate, {"crf": "21", "preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        # Untagged, a large video would be shown as BT.709, though it is converted as BT.601.
        stream.codec_context.colorspace = 6
        for picture in chain(first, rest):
            frame = av.VideoFrame.from_ndarray(fitted(picture, width, height), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
