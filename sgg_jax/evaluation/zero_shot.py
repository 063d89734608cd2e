"""Which (subject class, predicate, object class) triples count as zero-shot."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from sgg_jax._internal.files import read_json
from sgg_jax.data.statistics import triple_codes
from sgg_jax.data.vocabulary import ClassIndex
from sgg_jax.errors import located


@dataclass(frozen=True)
class ZeroShot:
    """The zero-shot triples: those in the sorted `codes`, or if `seen` is true, all others."""

    codes: Int[np.ndarray, " triples"]
    seen: bool

    @classmethod
    def all_but(cls, seen_triples: Int[np.ndarray, "triples 3"]) -> ZeroShot:
        return cls(np.unique(triple_codes(seen_triples)), seen=True)

    @classmethod
    def read(cls, path: Path, objects: ClassIndex, predicates: ClassIndex) -> ZeroShot:
        """Reads a JSON list of ["subject", "predicate", "object"]."""
        names = read_json(path, list[tuple[str, str, str]])
        with located(path):
            triples = [(objects[s], predicates[p], objects[o]) for s, p, o in names]
        return cls(np.unique(triple_codes(np.array(triples).reshape(-1, 3))), seen=False)

    def holds(self, triples: Int[np.ndarray, "triples 3"]) -> Bool[np.ndarray, " triples"]:
        first, end = (
            np.searchsorted(self.codes, triple_codes(triples), side) for side in ("left", "right")
        )
        return (end > first) != self.seen
