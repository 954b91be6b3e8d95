"""Read scalars from TensorBoard's event files. Its own reader takes seconds for one run."""

import struct
from bisect import bisect
from collections.abc import Container
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import masked_crc32c

RETURN = "eval/episodic_return"


class Events:
    """The records of a folder's files. Each is a length, its checksum, an event and a checksum."""

    def __init__(self, folder: Path) -> None:
        self.data, self.starts = b"", [0]
        length = struct.Struct("<Q").unpack_from
        for path in sorted(folder.glob("*tfevents*")):
            at = self.starts[-1]
            data = self.data = self.data[:at] + path.read_bytes()  # without a torn last record
            size = len(data)
            while at + 8 <= size and (at := at + 16 + length(data, at)[0]) <= size:
                self.starts.append(at)

    def points(self, tag: str, frames: Container[int] | None = None) -> dict[int, float]:
        """Every point of a tag, or those at these frames. Only records that name it are decoded."""
        found, name, end = {}, tag.encode(), 0
        while (at := self.data.find(name, end, self.starts[-1])) >= 0:
            i = bisect(self.starts, at)
            start, end = self.starts[i - 1], self.starts[i]
            record, checksum = self.data[start + 12 : end - 4], self.data[end - 4 : end]
            try:
                event = Event.FromString(record)
            except DecodeError:
                continue
            if frames is not None and event.step not in frames:
                continue
            if masked_crc32c(record) == int.from_bytes(checksum, "little"):
                for value in event.summary.value:
                    if value.tag == tag and value.HasField("simple_value"):
                        found[event.step] = float(f"{value.simple_value:.6g}")  # as in a CSV
        return found


def tags_in(folder: Path) -> list[str]:
    return sorted(EventAccumulator(str(folder)).Reload().Tags()["scalars"])
