"""MCAP files, and the `metadata.yaml` that joins them into one bag."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from devkit.errors import needs_extra
from tasnir_a2d2.export.ros.messages import TYPES, Message
from tasnir_a2d2.export.ros.sensors import STATIC_TOPIC

with needs_extra("ros"):
    from mcap.writer import CompressionType, Writer

_METADATA_VERSION = 5  # Humble's, which later releases read too
_NO_LIMIT = {"sec": 0, "nsec": 0}
_TRANSIENT_LOCAL = {
    "history": 1,  # keep the last
    "depth": 1,
    "reliability": 1,  # reliable
    "durability": 1,  # transient-local
    "liveliness": 1,  # automatic
    **dict.fromkeys(("deadline", "lifespan", "liveliness_lease_duration"), _NO_LIMIT),
    "avoid_ros_namespace_conventions": False,
}


class Contents(msgspec.Struct):
    """Of one file."""

    start_ns: int = 0
    end_ns: int = 0
    types: dict[str, str] = {}
    """By topic, as are `counts`."""
    counts: dict[str, int] = {}


def write_file(path: Path, messages: Iterable[Message]) -> Contents:
    """Not compressed, since nearly all of it is images, which are already."""
    contents, schemas, channels = Contents(), dict[str, int](), dict[str, int]()
    with path.open("wb") as file:
        writer = Writer(file, compression=CompressionType.NONE)
        writer.start(profile="ros2", library="tasnir-a2d2")
        for time_us, topic, content in messages:
            time, kind = time_us * 1000, content.__msgtype__
            if kind not in schemas:
                definition = TYPES.generate_msgdef(kind, ros_version=2)[0].encode()
                schemas[kind] = writer.register_schema(kind, "ros2msg", definition)
            if topic not in channels:
                channels[topic] = writer.register_channel(topic, "cdr", schemas[kind], _qos(topic))
                contents.types[topic], contents.counts[topic] = kind, 0
            data: Any = TYPES.serialize_cdr(content, kind)
            writer.add_message(channels[topic], time, data, time, contents.counts[topic])
            contents.counts[topic] += 1
            contents.start_ns, contents.end_ns = contents.start_ns or time, time
        writer.finish()  # type: ignore[no-untyped-call]
    return contents


def metadata(files: Mapping[str, Contents]) -> str:
    """From files in order of time. JSON is YAML too."""
    parts = list(files.values())
    types = {topic: kind for part in parts for topic, kind in part.types.items()}
    counts = sum((Counter(part.counts) for part in parts), Counter[str]())
    described = {t: {"name": t, "type": k, "serialization_format": "cdr"} for t, k in types.items()}
    information = {
        "version": _METADATA_VERSION,
        "storage_identifier": "mcap",
        **_extent(Contents(parts[0].start_ns, parts[-1].end_ns, types, counts)),
        "topics_with_message_count": [
            {"topic_metadata": described[topic] | _qos(topic), "message_count": counts[topic]}
            for topic in sorted(types)
        ],
        "compression_format": "",
        "compression_mode": "",
        "relative_file_paths": list(files),
        "files": [{"path": name, **_extent(part)} for name, part in files.items()],
    }
    return json.dumps({"rosbag2_bagfile_information": information}, indent=2) + "\n"


def _extent(contents: Contents) -> dict[str, object]:
    return {
        "starting_time": {"nanoseconds_since_epoch": contents.start_ns},
        "duration": {"nanoseconds": contents.end_ns - contents.start_ns},
        "message_count": sum(contents.counts.values()),
    }


def _qos(topic: str) -> dict[str, str]:
    """Nodes that start late must still get the mounts."""
    return {"offered_qos_profiles": json.dumps([_TRANSIENT_LOCAL]) if topic == STATIC_TOPIC else ""}
