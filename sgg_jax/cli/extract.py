"""Compute a dataset's features and write them to a feature store."""

from argparse import ArgumentParser
from collections.abc import Sequence

import sgg_jax


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("--dataset", required=True, help="a folder with train, val or test .jsonl")
    parser.add_argument("--extractor", required=True, help="layout: from box geometry alone")
    parser.add_argument("--out", required=True, metavar="STORE", help="the HDF5 file to write")
    parser.add_argument("--detections", metavar="FILE", help="a detector's boxes, for SGDet")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing store")
    flags = parser.parse_args(argv)
    store = sgg_jax.extract_store(
        flags.dataset, flags.extractor, flags.out, flags.overwrite, flags.detections
    )
    print(f"wrote {store} ({store.stat().st_size / 1e6:,.1f} MB)")
