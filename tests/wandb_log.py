"""Reading back what the real W&B client recorded."""

import json
import struct

BLOCK, HEADER = 32768, 7


class Recorded:
    """A .wandb file: protobuf records in LevelDB's log format."""

    def __init__(self, out, run_id):
        from wandb.proto.wandb_internal_pb2 import Record

        [file] = out.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
        data, at, pending, self.records = file.read_bytes(), HEADER, b"", []
        while at + HEADER <= len(data):
            if (left := BLOCK - at % BLOCK) < HEADER:
                at += left
                continue
            _, length, kind = struct.unpack_from("<IHB", data, at)
            pending += data[at + HEADER : at + HEADER + length]
            at += HEADER + length
            if kind in (1, 4):
                self.records.append(Record.FromString(pending))
                pending = b""
        self.files = file.parent / "files"
        self.run = self.of("run")[0]
        self.config = self.values(self.run.config.update)
        self.history = [self.values(row.item) for row in self.of("history")]
        self.summary = self.values(item for summary in self.of("summary") for item in summary.update)

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    @staticmethod
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    def logged(self, prefix):
        return any(key.startswith(prefix) for row in self.history for key in row)
