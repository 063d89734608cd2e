"""All that is known of the formats that earlier releases wrote. tests/released has one of each.

Store 1 and 2: no checksums, and text in attributes and HDF5's strings.
Run 1 and 2: no count of each predicate.
Run 1 to 3: no checksums of checkpoints, and no summary of the store.
Run 1 to 4: no checksums of the record, no hashes of the training scenes, and no copy of any code.
    The statistics, and every model's tables, have a row for every two classes.
Run 1 to 5: the config has the settings of every built-in part, used or not. Only a fusion can be a
    user's own. The classifier and the causal and FREQ heads' layers are at the weights' top level.
Run 1 to 6: no fitted temperature, and the MLP head lacks three settings.
"""

import copy
import mmap
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np

_HEAP = re.compile(b"GCOL\x01")
_HEADER = struct.Struct("<H6xQ")  # of an entry: its index and size. A heap's has the same length.
_TREE = r"^(params|averages|\d+/(?:trace|mu|nu))"  # of the variables, or in the optimiser's state
_CLASSIFIER = re.compile(_TREE + "/(?:logits|context_logits)/")
_IN_HEAD = re.compile(
    _TREE + "/(roles|pair|geometry|spatial|geometry_input|frequency|visual_logits|gate_logits"
    "|merge_context|merge_visual|merge_logits)/"
)


def upgraded_record(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a run's config.json with every key of today's. What it never recorded is empty."""
    if stored["format_version"] > 6:
        return stored
    probe, record = stored.get("fusion_probe"), copy.deepcopy(dict(stored))
    with suppress(LookupError, TypeError):  # converting a damaged record names the cause
        if (model := record["config"]["model"])["head"] == "mlp":
            model |= {"members": 1, "label_scale": 1.0, "log_prior": False}
    if stored["format_version"] > 5:
        return record
    unknown: dict[str, Any] = {"trained_on": {}, "checksums": None}
    with suppress(LookupError, TypeError):
        model = record["config"]["model"]
        if model["dropout"] is None:
            model["dropout"] = 0.1 if model["encoder"] == "transformer" else 0.2
    probes = {"fusion": probe} if probe else {}
    return {**unknown, "first_format": stored["format_version"], "probes": probes, **record}


def keys_to_compare(format_version: int, old: Iterable[str], new: Iterable[str]) -> set[str]:
    """Returns the keys of two records that must agree, where `old` has that format."""
    return {*old} | {*new} if format_version > 5 else {*old} & {*new}


def upgraded_weight_name(name: str) -> str:
    """Returns today's name of an array in a checkpoint, such as `params/classifier/bias`."""
    return _IN_HEAD.sub(r"\1/head/\2/", _CLASSIFIER.sub(r"\1/classifier/", name))


def temperature(first_format: int, is_bounded: Callable[[], bool]) -> float | None:
    """Returns the temperature that a run of format 6 or less implied, and None for a newer one."""
    if first_format > 6:
        return None
    return 0.1 if is_bounded() else 1.0


def has_scene_hashes(format_version: int) -> bool:
    return format_version > 4


def kept_settings(
    first_format: int, stored: Mapping[str, Any], asked: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the settings, by dotted key, that a resumed run keeps although its config differs.

    Before format 6, a run stored its choice of label embeddings, and no config changed SGDet's
    rules. Before format 5, tables were dense, and the small presets had a `validation.effect` of
    None, which is now "none".
    """
    kept = {k: x for k, x in stored.items() if first_format < 6 and k.startswith("sgdet.")}
    if first_format < 7:
        kept["adjustment.usual_boxes"] = None
    if first_format < 6 and asked.get(key := "model.label_embeddings", False) is None:
        kept[key] = stored.get(key)
    if first_format < 5:
        kept["model.related_pairs"] = None
        if (stored["validation.effect"], asked["validation.effect"]) == (None, "none"):
            kept["validation.effect"] = None
    return kept


def upgraded_statistics(arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Returns a run's statistics with rows only for the related pairs of classes."""
    if "counts" not in arrays:
        return arrays
    counts = arrays["counts"]
    related = np.argwhere(counts[..., 1:].any(axis=-1))
    return {
        "related_pairs": related,
        "relation_counts": counts[*related.T, 1:],
        "background": counts[..., 0].copy(),
        "predicate_counts": counts.sum(axis=(0, 1))[1:],  # where none were kept
        **{key: array for key, array in arrays.items() if key != "counts"},
    }


def checkpoint_is_unchecked(checksum_files_so_far: Iterable[Path]) -> bool:
    """Once a run has a checkpoint with checksums, every later one has them."""
    return not any(path.exists() for path in checksum_files_so_far)


def store_is_unchecked(file: h5py.File) -> bool:
    return bool(file.attrs["format_version"] < 3)


def store_texts(file: h5py.File, keys: Iterable[str]) -> list[str]:
    """Returns the texts at the root of an unchecked store."""
    _check_string_heaps(file)
    return [file.attrs.get(key, "") for key in keys]


def store_names(group: h5py.Group) -> tuple[bytes, bytes]:
    """Returns the ids and the files of an unchecked store's split, each as a JSON list."""
    files = [name.decode() for name in group["file"][:]]
    return b"[" + b",".join(group["image_id"][:]) + b"]", msgspec.json.encode(files)


def _check_string_heaps(file: h5py.File) -> None:
    """Raises ValueError if a heap of strings is damaged. Heaps lie in the gaps between the arrays.

    HDF5 walks a heap by the sizes of its entries, so it would loop for ever on one that was zeroed.
    """
    arrays = []

    def note(_: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and (start := item.id.get_offset()) is not None:
            arrays.append((start, start + item.id.get_storage_size()))

    file.visititems(note)
    with (
        Path(file.filename).open("rb") as raw,
        mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        gap, heaps = 0, []
        for start, end in [*sorted(arrays), (len(data), 0)]:
            heaps += [found.start() for found in _HEAP.finditer(data, gap, start)]
            gap = end
        if not all(_is_whole(data, heap) for heap in heaps):
            raise ValueError("its strings are damaged")


def _is_whole(data: mmap.mmap, heap: int) -> bool:
    entry = heap + _HEADER.size
    end = heap + int.from_bytes(data[heap + 8 : entry], "little")
    while entry + _HEADER.size <= end <= len(data):
        index, size = _HEADER.unpack_from(data, entry)
        if not index:  # the free space, which comes last
            return entry + size == end
        entry += _HEADER.size + -(-size // 8) * 8
    return entry <= end <= len(data)
