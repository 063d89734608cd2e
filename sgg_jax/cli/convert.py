"""Turn a public dataset's annotations into a dataset folder."""

from argparse import ArgumentParser
from collections.abc import Sequence

import sgg_jax


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add(
        "--format",
        required=True,
        type=str.lower,
        help="vg150, vg (raw JSON), vrd, gqa, gqa200, open-images, coco, csv or label-studio",
    )
    add("--source", required=True, metavar="DIR", help="the folder with the unpacked downloads")
    add("--out", required=True, metavar="DATASET", help="the folder to write")
    add("--images", metavar="DIR", help="the photos, unless they are under --source")
    add("--objects", type=int, metavar="N", help="vg and gqa: keep the N commonest; 0 keeps all")
    add("--predicates", type=int, metavar="N", help="the same, for predicates")
    add("--val-images", type=int, metavar="N", help="hold out the first N training scenes")
    add("--skip-oversized", action="store_true", help="skip and list scenes over a size limit")
    add("--overwrite", action="store_true", help="replace an existing dataset")
    flags = parser.parse_args(argv)
    for split, size in sgg_jax.convert(**vars(flags)).items():
        print(
            f"{split}: {size.scenes:,} scenes, {size.boxes:,} boxes, {size.relations:,} relations"
        )
