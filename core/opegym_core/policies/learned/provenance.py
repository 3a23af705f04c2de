"""What a learned policy keeps of its log: enough to know it again, and none of its values."""

import base64
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from opegym_core.arrays import BoolArray, IntArray
from opegym_core.errors import whole_number


class Provenance(NamedTuple):
    """The `digests` of a log's first `rows` in equal blocks, and which episodes were held out."""

    rows: int
    #: 0 for a block without rows.
    digests: tuple[int, ...]
    #: A bit for each row, set where an episode starts that played no part in learning.
    held_out: bytes

    def is_held_out(self, first_rows: IntArray) -> BoolArray:
        """Return whether the episodes that start at these rows were held out."""
        bits = np.unpackbits(np.frombuffer(self.held_out + b"\0", dtype=np.uint8))
        return np.asarray(bits.take(first_rows, mode="clip"), dtype=bool)

    def to_json(self) -> dict[str, Any]:
        """Return it as plain data. The digests are text, since JSON's numbers may lose digits."""
        return {
            "rows": self.rows,
            "digests": [f"{digest:x}" for digest in self.digests],
            "held_out": base64.b64encode(self.held_out).decode(),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        digests = tuple(int(digest, 16) for digest in data["digests"])
        return cls(
            whole_number("rows", data["rows"], 1), digests, base64.b64decode(data["held_out"])
        )
