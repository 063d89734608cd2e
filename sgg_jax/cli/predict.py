"""Predict scene graphs for photos, as JSON lines and pictures."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import sgg_jax
from sgg_jax._internal.result_files import check_outputs
from sgg_jax._internal.run_files import SHIPPED
from sgg_jax.cli.flags import add_graph_flags, add_model_flags, seeds, words
from sgg_jax.errors import SggError

_FORMATS = "text", "dot", "node-link"


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s [RUN] PHOTO [PHOTO ...] [options]"
    add(
        "paths",
        metavar="PHOTO",
        nargs="+",
        help="files, or folders to search; a run folder first replaces the shipped model",
    )
    add_graph_flags(add)
    add("--top-k", type=int, metavar="K", help="the plain ranking, in place of a clean graph")
    add("--out", type=Path, default=Path("graphs"), metavar="DIR", help="default: graphs")
    add("--also", type=words, default=[], metavar=",".join(_FORMATS), help="more files per photo")
    add("--draw", type=int, default=20, metavar="K", help="triples per picture; 0 for no pictures")
    add("--overwrite", action="store_true", help="replace earlier results in --out")
    add("--boxes", metavar="PATH", help="JSON lines, COCO results, or a folder of YOLO text files")
    add("--box-names", metavar="FILE|coco", help="the names of YOLO's or COCO's class numbers")
    add("--detector", help="own, owlvit or FILE.py:NAME; default: the run's own, if any")
    add("--max-detections", type=int, metavar="N", help="default: 80, or 64 on VGG16")
    add_model_flags(add)
    add("--seeds", type=seeds, metavar="0,1,2", help="PUM predicts once per seed")
    flags = parser.parse_intermixed_args(argv)
    if flags.draw < 0:
        parser.error("--draw cannot be negative")
    for name in set(flags.also).difference(_FORMATS):
        parser.error(f"--also has no format {name!r}; choose from {', '.join(_FORMATS)}")
    folder, photos = _run_and_photos(flags.paths)
    from sgg_jax.report.graph_files import FILE_NAME, GraphFolder, stamp

    out = flags.out.expanduser()
    check_outputs([(out / FILE_NAME, None)], [flags.boxes])
    sources = [Path(name).expanduser() for name in (flags.boxes, flags.box_names) if name]
    stamps = [
        max(map(stamp, [path, *path.glob("*")]), key=lambda s: s[1:]) for path in (folder, *sources)
    ]
    job = vars(flags) | {"overwrite": None, "stamps": stamps, "from": Path.cwd()}
    results = GraphFolder(out, job, flags.also, flags.draw, flags.overwrite)

    run = sgg_jax.load_run(folder, flags.fusion, trust_code=flags.trust_code)
    if flags.adjustment is not None:
        run = run.adjusted(flags.adjustment, flags.effect)
    keys = "boxes", "box_names", "objects", "detector", "max_detections", "effect", "seeds"
    options = {key: getattr(flags, key) for key in (*keys, "top_k", "min_score")}
    results.write(lambda skip: sgg_jax.predict_photos(run, photos, skip=skip, **options))
    print(f"wrote {results.file}" + ", with a picture of each photo beside it" * bool(flags.draw))


def _run_and_photos(paths: Sequence[str]) -> tuple[Path, Sequence[str]]:
    """Tells whether the first path is a run. A mistyped run must not pass for a missing photo."""
    from sgg_jax.data.photo_files import find_photos
    from sgg_jax.data.photos import SUFFIXES

    first, record = Path(paths[0]).expanduser(), Path(paths[0], "config.json").expanduser()
    if record.is_file() and b'"format_version"' in record.read_bytes():
        if len(paths) == 1:
            raise SggError(f"{first}: is a run; give the photos after it")
        return first, paths[1:]
    if len(paths) > 1 and not (first.is_file() or first.suffix.lower() in SUFFIXES):
        if paths[0] == SHIPPED.name and not first.exists():
            return SHIPPED, paths[1:]
        if not find_photos([first])[0]:
            raise SggError(f"{first}: is neither a run nor a folder with photos")
    return SHIPPED, paths
