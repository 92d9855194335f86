"""What version 2 of an optimizer's checkpoint adds to each group.

`dcp.load` fails on any key that a file lacks, so the layout can never gain one, and torch takes
apart any container in it. So the notes are JSON, in the value of the group's version key.
"""

import codecs
import json
from typing import Any

from torch import Tensor

from funcopt._checkpoint import flat as _flat

VERSION = 2


class Stamp(str):
    """The notes as text. The tensors of `shared` join it when it is pickled, so nothing syncs."""

    shared: dict[str, Tensor]

    @classmethod
    def of(cls, notes: dict[str, Any], shared: dict[str, Tensor]) -> "Stamp":
        stamp = cls(json.dumps({"version": VERSION, **notes}))
        stamp.shared = shared
        return stamp

    def __reduce_ex__(self, protocol: Any) -> Any:
        notes = json.loads(self) | {"shared": {key: x.tolist() for key, x in self.shared.items()}}
        return codecs.encode, (json.dumps(notes), "latin1")  # as `weights_only` reads any bytes


def parsed(stamp: Any) -> dict[str, Any]:
    """The notes in a group's stamp. Version 1 has none."""
    notes = json.loads(stamp) if isinstance(stamp, str | bytes) else {"version": stamp}
    _flat.check_known(notes.pop("version"))
    return notes | {"shared": stamp.shared} if isinstance(stamp, Stamp) else notes
