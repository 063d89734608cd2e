"""Predict scene graphs for photos, as JSON lines and pictures."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import msgspec

import sgg_jax
from sgg_jax.cli.flags import ADJUSTMENT, seeds
from sgg_jax.errors import SggError
from sgg_jax.files import check_outputs, written_whole
from sgg_jax.settings import EffectKind


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder")
    add("photos", metavar="PHOTO", nargs="+", help="files, or folders to search")
    add("--out", type=Path, default=Path("graphs"), metavar="DIR", help="default: graphs")
    add("--boxes", metavar="FILE", help="each photo's boxes, one photo a line")
    add("--detector", help="own or owlvit; default: the run's own, if it has one")
    add("--max-detections", type=int, metavar="N", help="default: 80")
    add("--effect", choices=get_args(EffectKind), type=str.lower, help="default: the config's")
    add("--adjustment", **ADJUSTMENT)
    add("--seeds", type=seeds, default=[0], metavar="0,1,2", help="with PUM, one reading each")
    add("--top-k", type=int, default=100, metavar="K", help="triples a photo; default: 100")
    add("--draw", type=int, default=10, metavar="K", help="triples a picture; 0 for no pictures")
    add("--overwrite", action="store_true", help="replace earlier results in --out")
    flags = parser.parse_intermixed_args(argv)
    if flags.draw < 0:
        parser.error("--draw cannot be negative")
    file = flags.out / "graphs.jsonl"
    check_outputs([file], [flags.boxes])
    if file.exists() and not flags.overwrite:
        raise SggError(f"{file}: already exists; use another --out, or pass --overwrite")

    from tqdm import tqdm

    from sgg_jax.runs.photos import PICTURE_SUFFIX

    options = "boxes", "detector", "max_detections", "effect", "seeds", "top_k"
    run = sgg_jax.load_run(flags.run)
    if flags.adjustment is not None:
        run = run.adjusted(flags.adjustment, flags.effect)
    graphs = sgg_jax.predict_photos(
        run, flags.photos, **{key: getattr(flags, key) for key in options}
    )
    names: set[str] = set()
    with written_whole(file) as scratch, scratch.open("wb") as lines:
        for graph in tqdm(graphs, "predict", unit="photo", leave=False, disable=None):
            lines.write(msgspec.json.encode(graph) + b"\n")
            phrases = dict.fromkeys(" ".join(triple[:3]) for triple in graph["named_triples"])
            best = "; ".join(list(phrases)[:3])
            tqdm.write(f"{graph['file']}: {best or 'no relation'}")
            name = Path(graph["file"]).stem
            name += f"-{len(names)}" * (name.casefold() in names)
            names.add(name.casefold())
            if flags.draw:
                sgg_jax.draw_graph(graph, flags.draw).savefig(
                    flags.out / (name + PICTURE_SUFFIX), pil_kwargs={"compress_level": 2}
                )
    print(f"wrote {file}" + (", with a picture of each photo beside it" if flags.draw else ""))
