"""Predict scene graphs for photos, as JSON lines and pictures."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import sgg_jax
from sgg_jax._internal.result_files import check_outputs
from sgg_jax.cli.flags import add_model_flags, seeds


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder")
    add("photos", metavar="PHOTO", nargs="+", help="files, or folders to search")
    add("--out", type=Path, default=Path("graphs"), metavar="DIR", help="default: graphs")
    add("--boxes", metavar="FILE", help="each photo's boxes, one photo per line")
    add("--detector", help="own, owlvit or FILE.py:NAME; default: the run's own, if any")
    add("--max-detections", type=int, metavar="N", help="default: 80, or 64 on VGG16")
    add_model_flags(add)
    add("--seeds", type=seeds, default=[0], metavar="0,1,2", help="PUM predicts once per seed")
    add("--top-k", type=int, default=100, metavar="K", help="triples per photo; default: 100")
    add("--draw", type=int, default=10, metavar="K", help="triples per picture; 0 for no pictures")
    add("--overwrite", action="store_true", help="replace earlier results in --out")
    flags = parser.parse_intermixed_args(argv)
    if flags.draw < 0:
        parser.error("--draw cannot be negative")
    file = flags.out / "graphs.jsonl"
    check_outputs([(file, None)], [flags.boxes])
    from sgg_jax.report.graph_files import check_no_results, write_graphs

    if not flags.overwrite:
        check_no_results(file, pictures=flags.draw > 0)

    options = "boxes", "detector", "max_detections", "effect", "seeds", "top_k"
    run = sgg_jax.load_run(flags.run, flags.fusion, trust_code=flags.trust_code)
    if flags.adjustment is not None:
        run = run.adjusted(flags.adjustment, flags.effect)
    graphs = sgg_jax.predict_photos(
        run, flags.photos, **{key: getattr(flags, key) for key in options}
    )
    write_graphs(graphs, file, flags.draw)
    print(f"wrote {file}" + (", with a picture of each photo beside it" if flags.draw else ""))
