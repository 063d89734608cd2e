"""TensorFlow Datasets builders that use the readers of `sgg convert`. TensorFlow is not needed.

Importing this module registers `visual_genome` and `vrd`.
"""

import shutil
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from zipfile import BadZipFile, ZipFile

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.dataset_builder import ShardBasedBuilder

from sgg_jax.data.dataset import SPLITS, Dataset
from sgg_jax.data.photos import PhotoFile, Photos
from sgg_jax.data.scenes import Scene
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.formats.conversion import READERS, checked_scenes
from sgg_jax.formats.source import Source


# The usual GeneratorBasedBuilder needs TensorFlow once a split is over 1,000 MiB.
class _SceneGraphs(ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    VERSION = tfds.core.Version("2.0.0")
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
            "file": tfds.features.Text(doc="The photo's path, from the builder's data_dir"),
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

    def _files(self, dl_manager: Any) -> dict[str, Path]:
        """Downloads the files, and returns their paths by their original names."""
        return dl_manager.download({url.rpartition("/")[2]: url for url in self.URLS})

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, Any]:
        folder = Path(self.data_dir).resolve()
        (unpacked := folder / "files").mkdir()
        for name, path in self._files(dl_manager).items():
            if not name.endswith(".zip"):
                shutil.copyfile(path, unpacked / name)
                continue
            try:
                with ZipFile(path) as archive:  # TFDS's own extraction needs TensorFlow
                    archive.extractall(unpacked)
            except (BadZipFile, EOFError, zlib.error) as error:
                raise SggError(f"{path}: cut off, or not a zip file ({error})") from None
        annotations = READERS[self.FORMAT](Source(unpacked))
        self.info.metadata.update(vars(annotations.vocabulary))
        splits: dict[str, list[dict[str, Any]]] = {}
        for split, _, scene in checked_scenes(annotations, self.VAL_IMAGES, self.name):
            if not scene.file:
                raise SggError(f"{self.name}: the download lacks image {scene.image_id!r}")
            splits.setdefault(split, []).append({
                "image_id": str(scene.image_id),
                "file": Path(scene.file).relative_to(folder).as_posix(),
                "size": np.array([scene.width, scene.height], np.float32),
                "boxes": scene.boxes,
                "labels": scene.labels,
                "relations": scene.relations,
            })  # fmt: skip
        return {split: [partial(enumerate, rows)] for split, rows in splits.items()}


class VisualGenome(_SceneGraphs):
    """Visual Genome (Krishna et al., 2017) in the VG150 split of Xu et al. (2017)."""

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

    FORMAT = "vrd"
    VAL_IMAGES = 400
    URLS = ("https://cs.stanford.edu/people/ranjaykrishna/vrd/json_dataset.zip",)
    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        "VRD's photos must be downloaded by hand, since their official link is dead. Put a copy of "
        "sg_dataset.zip in TFDS's folder for manual downloads, and run the same command again."
    )

    def _files(self, dl_manager: Any) -> dict[str, Path]:
        try:
            photos = dl_manager.manual_dir / "sg_dataset.zip"
        except AssertionError:  # TFDS raises this if the folder is missing or empty
            photos = dl_manager.download_dir / "manual/sg_dataset.zip"
        if not photos.exists():
            raise SggError(f"{photos}: no such file. {self.MANUAL_DOWNLOAD_INSTRUCTIONS}")
        return super()._files(dl_manager) | {photos.name: photos}


_BUILDERS = {"visual_genome": VisualGenome, "vrd": Vrd}


def _prepared(name: str) -> Any:
    if name not in _BUILDERS:
        raise SggError(f"unknown TFDS dataset {name!r}; choose from {', '.join(_BUILDERS)}")
    builder = _BUILDERS[name]()
    if (first := builder.data_path.with_name("1.0.0")).exists() and not builder.is_prepared():
        return tfds.builder_from_directory(first)  # its photos may be the user's only copy
    try:
        builder.download_and_prepare()
    except tfds.download.DownloadError as error:
        raise SggError(f"{name}: {error}") from None
    return builder


def read_dataset(name: str) -> Dataset:
    """Returns the dataset, after downloading it if needed. A scene's `file` is SPLIT/INDEX."""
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
    builder = _prepared(name)
    sources = builder.as_data_source()

    def photo(scene: Scene) -> PhotoFile:
        split, index = scene.file.split("/")
        row = sources[split][int(index)]
        # Version 1.0.0 has the photos in its records.
        return row["image"] if "image" in row else Path(builder.data_dir, row["file"].decode())

    return photo
