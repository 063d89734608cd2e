"""The shipped model on generated photos: a warm call, and a stream."""

import tempfile
from pathlib import Path

from extraction import random_photos
from measuring import Figures, timed

import sgg_jax


def figures(repeats: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        files, predictor = (
            [scene.file for scene in random_photos(Path(folder))],
            sgg_jax.Predictor(),
        )
        call = timed(lambda: predictor(files[0])["width"], repeats)
        stream = timed(lambda: len(list(predictor.stream(files))), 1)
    return {
        "seconds": {"predict/call": call.seconds, "compile/predict": call.compiling},
        "images_per_second": {"predict/stream": len(files) / stream.seconds},
    }
