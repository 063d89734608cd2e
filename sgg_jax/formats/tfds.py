"""TensorFlow Datasets builders, over the same readers as convert.py. TensorFlow is not needed.

Importing this module registers `visual_genome` and `vrd`.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds

from sgg_jax.data.dataset import SPLITS, Dataset
from sgg_jax.data.photos import Photos
from sgg_jax.data.scenes import Scene
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.formats.conversion import READERS, checked_scenes
from sgg_jax.formats.source import Source


class _SceneGraphs(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    FORMAT: ClassVar[str]
    URLS: ClassVar[Sequence[str]]
    VAL_IMAGES: ClassVar[int | None] = None

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "file_format": "array_record"})

    def _info(self) -> tfds.core.DatasetInfo:
        def rows(*width: int, dtype: type) -> Any:
            return tfds.features.Tensor(shape=(None, *width), dtype=dtype)

        features = {
            "image_id": tfds.features.Text(),
            "image": tfds.features.Tensor(shape=(), dtype=np.bytes_, doc="The file's bytes"),
            "size": tfds.features.Tensor(shape=(2,), dtype=np.float32, doc="Width and height"),
            "boxes": rows(4, dtype=np.float32),
            "labels": rows(dtype=np.int32),
            "relations": rows(3, dtype=np.int32),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"{self.__doc__} Classes count from 1; the metadata has their names.",
            features=tfds.features.FeaturesDict(features),
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _download_and_prepare(self, dl_manager: Any, **options: Any) -> None:
        downloads = dl_manager.download(list(self.URLS))
        with tempfile.TemporaryDirectory(dir=dl_manager.download_dir) as folder:
            self._unpacked = Path(folder)
            for url, path in zip(self.URLS, downloads, strict=True):
                if url.endswith(".zip"):
                    shutil.unpack_archive(path, folder, "zip")  # TFDS's own way needs TensorFlow
                else:
                    shutil.copy(path, self._unpacked / url.rpartition("/")[2])
            super()._download_and_prepare(dl_manager, **options)

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        annotations = READERS[self.FORMAT](Source(self._unpacked))
        self.info.metadata.update(vars(annotations.vocabulary))
        splits: dict[str, list[Scene]] = {}
        for split, record in checked_scenes(annotations, self.VAL_IMAGES, self.name):
            if record.file is None:
                raise SggError(f"{self.name}: the download lacks image {record.image_id!r}")
            splits.setdefault(split, []).append(record.scene(annotations.vocabulary))
        return {split: self._generate_examples(scenes) for split, scenes in splits.items()}

    def _generate_examples(self, scenes: Sequence[Scene]) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, scene in enumerate(scenes):
            yield index, {
                "image_id": str(scene.image_id),
                "image": Path(scene.file).read_bytes(),
                "size": np.array([scene.width, scene.height], np.float32),
                "boxes": scene.boxes,
                "labels": scene.labels,
                "relations": scene.relations,
            }  # fmt: skip


class VisualGenome(_SceneGraphs):
    """Visual Genome (Krishna et al., 2017) in the VG150 split of Xu et al. (2017)."""

    VERSION = tfds.core.Version("1.0.0")
    FORMAT = "vg150"
    URLS = (
        "https://cs.stanford.edu/people/rak248/VG_100K_2/images.zip",
        "https://cs.stanford.edu/people/rak248/VG_100K_2/images2.zip",
        "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset/image_data.json.zip",
        "http://svl.stanford.edu/projects/scene-graph/dataset/VG-SGG.h5",
        "http://svl.stanford.edu/projects/scene-graph/dataset/VG-SGG-dicts.json",
    )


class Vrd(_SceneGraphs):
    """Visual Relationship Detection (Lu et al., 2016), with 400 training images held out."""

    VERSION = tfds.core.Version("1.0.0")
    FORMAT = "vrd"
    VAL_IMAGES = 400
    URLS = (
        "https://cs.stanford.edu/people/ranjaykrishna/vrd/json_dataset.zip",
        "http://imagenet.stanford.edu/internal/jcjohns/scene_graphs/sg_dataset.zip",
    )


_BUILDERS = {"visual_genome": VisualGenome, "vrd": Vrd}


def _prepared(name: str) -> Any:
    if name not in _BUILDERS:
        raise SggError(f"unknown TFDS dataset {name!r}; choose from {', '.join(_BUILDERS)}")
    builder = _BUILDERS[name]()
    try:
        builder.download_and_prepare()
    except tfds.download.DownloadError as error:
        raise SggError(f"{name}: {error}") from None
    return builder


def read_dataset(name: str) -> Dataset:
    """Downloads and prepares the dataset if need be. A scene's `file` is SPLIT/INDEX."""
    builder = _prepared(name)
    vocabulary = Vocabulary(*(tuple(builder.info.metadata[k]) for k in ("objects", "predicates")))

    def scene(row: dict[str, Any], file: str) -> Scene:
        arrays = row["boxes"].reshape(-1, 4), row["labels"], row["relations"].reshape(-1, 3)
        width, height = row["size"].tolist()
        return Scene(row["image_id"].decode(), width, height, *arrays, file)

    sources = builder.as_data_source()
    splits = {
        split: [scene(row, f"{split}/{index}") for index, row in enumerate(sources[split])]
        for split in SPLITS
        if split in sources
    }
    return Dataset(vocabulary, splits)


def photos(name: str) -> Photos:
    sources = _prepared(name).as_data_source()

    def photo(scene: Scene) -> bytes:
        split, index = scene.file.split("/")
        return sources[split][int(index)]["image"]

    return photo
