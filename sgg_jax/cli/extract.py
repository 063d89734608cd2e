"""Compute a dataset's features, or read your own, and write a feature store."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import get_args

import sgg_jax
from sgg_jax._internal.outputs import readable_size
from sgg_jax.config.schema import Precision

_DEFAULT = "owlvit+dinov2"


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("--dataset", required=True, help="a dataset folder, tfds:visual_genome or tfds:vrd")
    add(
        "--extractor",
        help=f"{_DEFAULT} (the default), owlvit, dinov2, vgg16, resnet50, a detector's .pth or "
        ".tar, a run folder, your own FILE.py:NAME, or layout, which needs no photos",
    )
    add("--features", metavar="FOLDER", help="your own: IMAGE_ID.npz files, or bottom-up TSV files")
    add("--out", required=True, metavar="STORE", help="the HDF5 file to write")
    add("--vocabulary", metavar="FILE", help="a checkpoint's classes: VG-SGG-dicts.json")
    add("--precision", choices=get_args(Precision), help="default: bfloat16, or the run's")
    add("--no-maps", action="store_true", help="leave out the maps that fine-tuning reads")
    add("--overwrite", action="store_true", help="replace an existing store")
    add = parser.add_argument_group("for SGDet").add_argument
    add("--detections", metavar="FILE", help="a file of boxes from any detector")
    add("--detector", help="own (the extractor's), owlvit, or your own FILE.py:NAME")
    add("--max-detections", type=int, metavar="N", help="default: 80, or 64 on VGG16")
    add("--training-pairs", type=int, metavar="N", help="pairs per image; default: up to 512 KB")
    add("--only-detections", action="store_true", help="leave out the annotated boxes' features")
    options = vars(parser.parse_args(argv))
    dataset, features, out, overwrite = map(
        options.pop, ("dataset", "features", "out", "overwrite")
    )
    if features is None:
        extractor = options.pop("extractor") or _DEFAULT
        options["maps"] = not options.pop("no_maps")
        store = sgg_jax.extract_store(dataset, extractor, out, overwrite, **options)
    elif given := [name for name, value in options.items() if value not in (None, False)]:
        parser.error(f"--{given[0].replace('_', '-')} would be ignored with --features")
    else:
        store = sgg_jax.store_features(dataset, features, out, overwrite)
    print(f"wrote {store} ({readable_size(store.stat().st_size)})")
