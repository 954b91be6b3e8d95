"""Read scalars from TensorBoard's event files. Its own reader takes seconds for one run."""

import struct
from collections.abc import Collection
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import masked_crc32c

RETURN = "eval/episodic_return"


class Events:
    """The records of a folder's files. Each is a length, its checksum, an event and a checksum."""

    def __init__(self, folder: Path) -> None:
        data, starts, length = b"", [0], struct.Struct("<Q").unpack_from
        for path in sorted(folder.glob("*tfevents*")):
            at = starts[-1]
            data = data[:at] + path.read_bytes()  # without a torn last record
            size = len(data)
            while at + 8 <= size and (at := at + 16 + length(data, at)[0]) <= size:
                starts.append(at)
        self.data, self.starts = data, np.array(starts)

    def points(self, tag: str, frames: Collection[int] | None = None) -> dict[int, float]:
        """Every point of a tag, or those at these frames. Only records that name it are decoded."""
        mentions, at, name, size = [], -1, tag.encode(), int(self.starts[-1])
        while (at := self.data.find(name, at + 1, size)) >= 0:
            mentions.append(at)
        after = np.searchsorted(self.starts, mentions, side="right")
        spans = list(zip(self.starts[after - 1].tolist(), self.starts[after].tolist(), strict=True))
        if frames is not None:  # an event begins with 9 bytes of time, and then its step
            steps = tuple(Event(step=x).SerializeToString() or b"*" for x in frames)  # 0 is omitted
            spans = [span for span in spans if self.data.startswith(steps, span[0] + 12 + 9)]
        found = {}
        for start, end in spans:
            record, checksum = self.data[start + 12 : end - 4], self.data[end - 4 : end]
            if masked_crc32c(record) == int.from_bytes(checksum, "little"):
                event = Event.FromString(record)
                for value in event.summary.value:
                    if value.tag == tag and value.HasField("simple_value"):
                        found[event.step] = float(f"{value.simple_value:.6g}")  # as in a CSV
        return found


def tags_in(folder: Path) -> list[str]:
    return sorted(EventAccumulator(str(folder)).Reload().Tags()["scalars"])
