"""A user's own code in a run: its copies, whether it may be run, and whether it has changed."""

import ast
import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sgg_jax._internal.outputs import written_whole
from sgg_jax.config import plugins
from sgg_jax.config.trust import is_trusted, trust
from sgg_jax.errors import SggError
from sgg_jax.models.assembly import Locate, Parts
from sgg_jax.models.model import RelationModel
from sgg_jax.runs.probes import Probe, probes_of, same_probe

_log = logging.getLogger(__name__)


def copy_of(kind: str, run: Path) -> Path:
    return run / f"trained_{kind}.py"


class Code(NamedTuple):
    """The plug-ins of one model, by their kind."""

    references: Mapping[str, str]
    sources: Mapping[str, bytes]  # empty where there is none
    probes: Mapping[str, Probe]

    @classmethod
    def of(cls, parts: Parts, model: RelationModel) -> Code:
        references = plugins.plug_ins(parts.settings)
        copies = {kind: parts.locate(kind, reference) for kind, reference in references.items()}
        sources = {
            kind: copy.read_bytes() if copy else plugins.source_of(references[kind])
            for kind, copy in copies.items()
        }
        return cls(references, sources, probes_of(parts, model))

    def keep(self, run: Path) -> None:
        """Saves the sources in a run, and notes that this user has trained with them."""
        for kind, reference in self.references.items():
            with written_whole(copy_of(kind, run)) as scratch:
                scratch.write_bytes(self.sources[kind])
            trust(reference, self.sources[kind])

    def changed_in(self, later: Code) -> list[str]:
        """Returns the kinds that differ, or "model" if only the whole model's results do.

        A part may have moved to another file, and its comments may have changed.
        """
        kinds = [kind for kind in plugins.KEYS if kind in {*self.references, *later.references}]
        changed = [kind for kind in kinds if not self._has(kind, later)]
        return changed or ["model"] * (not self.computes_like("model", later.probes))

    def computes_like(self, key: str, probes: Mapping[str, Probe]) -> bool:
        return key not in self.probes or same_probe(self.probes[key], probes.get(key, ()))

    def _has(self, kind: str, later: Code) -> bool:
        if kind not in self.references or kind not in later.references:
            return False
        if kind in self.probes:
            return self.computes_like(kind, later.probes)
        first, second = (code.references[kind].rpartition(":")[2] for code in (self, later))
        if not (self.sources[kind] and later.sources[kind]):
            return first == second
        return _definition(self.sources[kind], first) == _definition(later.sources[kind], second)


def _definition(source: bytes, name: str) -> list[str]:
    """Returns the top-level statements that `name` depends on, without comments or docstrings."""
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # a damaged copy
        return [source.hex()]
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]

    def names(statement: ast.AST) -> set[str]:
        return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}

    def sets(statement: ast.stmt) -> set[str]:
        """Returns the names that a statement may change. A call may change any that it has."""
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            return {statement.name}
        if isinstance(statement, ast.Assign):
            return set().union(*map(names, statement.targets))
        nodes = ast.walk(statement)
        return names(statement) | {
            getattr(n, "asname", "") or getattr(n, "name", "") for n in nodes
        }

    needed, size = {name}, 0
    while size < (size := len(needed)):
        needed = needed.union(*(names(one) for one in tree.body if sets(one) & needed))
    return [ast.unparse(statement) for statement in tree.body if sets(statement) & needed]


def locator(run: Path, trusted: bool, replaced: str | None = None) -> Locate:
    """Returns a function that finds the code that a run trained with, if this user may run it.

    That is the original while it is unchanged, and otherwise the run's copy. The caller has named
    other code for the kind `replaced`.
    """

    @cache
    def locate(kind: str, reference: str) -> Path | None:
        if kind == replaced:
            return None
        copy = copy_of(kind, run)
        source = copy.read_bytes() if copy.exists() else b""
        if not trusted and not is_trusted(reference, source):
            read = f"Read {copy}. " if copy.exists() else ""
            raise SggError(
                f"loading it would run the code {reference!r}, and nothing shows that you trained "
                f"it here. {read}If you trust it, pass --trust-code (in Python, trust_code=True)"
                + ", or name the code with --fusion"
                * (kind == "fusion")
            )
        if not copy.exists() or not plugins.can_run_as_file(reference):
            return None
        if (current := plugins.source_of(reference)) and current != source:
            _log.warning("%s has changed since training; using the copy in %s", reference, copy)
        return None if current == source else copy

    return locate
