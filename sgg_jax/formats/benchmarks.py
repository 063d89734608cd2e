"""Reads Open Images V6 as PySGG prepared it, and GQA-200 as SHA-GCL did."""

from collections.abc import Iterator, Sequence

import msgspec

from sgg_jax._internal.files import read_json, stream_json
from sgg_jax.data.dataset import SPLITS, Box, SceneRecord, Side
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.formats.source import Annotations, PhotoSize, Source, class_name

Relations = list[tuple[int, int, int]]  # the subject's box, the object's box, the predicate
_SKIPPED_TEST_RECORD, _GQA_CLASSES = 5579, (201, 101)  # as in its reference loader


class _OpenImagesNames(msgspec.Struct):
    obj: tuple[str, ...]
    rel: tuple[str, ...]


class _OpenImagesRecord(msgspec.Struct):
    img_fn: str
    img_size: tuple[Side, Side]
    bbox: list[Box]
    det_labels: list[int]
    rel: Relations


class _GqaNames(msgspec.Struct):
    ind_to_classes: tuple[str, ...]
    ind_to_predicates: tuple[str, ...]


class _GqaSplit(msgspec.Struct):
    filenames_all: list[str]
    img_info_all: list[PhotoSize]
    gt_boxes_all: list[list[Box]]
    gt_classes_all: list[list[int]]
    relationships_all: list[Relations]


def _named(
    names: tuple[Sequence[str], Sequence[str]], labels: list[int], relations: Relations
) -> tuple[list[str], list[tuple[int, str, int]]]:
    objects, predicates = names
    rows = [(subject, class_name(predicates, p), object_) for subject, object_, p in relations]
    return [class_name(objects, label) for label in labels], rows


def _distinct(names: Sequence[str]) -> tuple[str, ...]:
    """Adds its number to a name that an earlier class has, so that the two stay apart."""
    return tuple(
        name if names.index(name) == n else f"{name} ({n})" for n, name in enumerate(names)
    )


def read_open_images(source: Source) -> Annotations:
    names = read_json(source.require("categories_dict.json"), _OpenImagesNames)
    classes = _distinct(names.obj), _distinct(names.rel)
    source.require(*(f"vrd-{split}-anno.json" for split in SPLITS))
    files = {split: path for split in SPLITS if (path := source.find(f"vrd-{split}-anno.json"))}

    def scenes() -> Iterator[tuple[str, SceneRecord]]:
        for split, path in files.items():
            for one in stream_json(path, _OpenImagesRecord):
                with located(f"{path}: image {one.img_fn}"):
                    labels, rows = _named(classes, one.det_labels, one.rel)
                if rows:
                    photo = source.photo(f"{one.img_fn}.jpg")
                    yield (
                        split,
                        SceneRecord(one.img_fn, one.bbox, labels, *one.img_size, rows, photo),
                    )

    return Annotations(Vocabulary(*classes), scenes(), has_test="test" in files)


def read_gqa200(source: Source) -> Annotations:
    listed = read_json(source.require("GQA_200_ID_Info.json"), _GqaNames)
    names = listed.ind_to_classes, listed.ind_to_predicates
    source.require("GQA_200_Train.json", "GQA_200_Test.json")

    def scenes() -> Iterator[tuple[str, SceneRecord]]:
        for split in ("train", "test"):
            if (path := source.find(f"GQA_200_{split.title()}.json")) is None:
                continue
            columns = msgspec.structs.astuple(read_json(path, _GqaSplit))
            if len(set(map(len, columns))) > 1:
                raise SggError(f"{path}: its five lists differ in length")
            is_published = split == "test" and tuple(map(len, names)) == _GQA_CLASSES
            for index, (file, size, boxes, *numbered) in enumerate(zip(*columns, strict=True)):
                with located(f"{path}: image {file}"):
                    labels, rows = _named(names, *numbered)
                if rows and not (is_published and index == _SKIPPED_TEST_RECORD):
                    objects = file.rpartition(".")[0] or file, boxes, labels
                    yield (
                        split,
                        SceneRecord(*objects, size.width, size.height, rows, source.photo(file)),
                    )

    return Annotations(Vocabulary(names[0][1:], names[1][1:]), scenes())
