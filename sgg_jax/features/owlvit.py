"""Boxes for any class names, from OWL-ViT (Minderer et al., 2022) in PyTorch."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from PIL import Image

from sgg_jax.data.scenes import Scene, detected_scene
from sgg_jax.errors import SggError, needing
from sgg_jax.ops.nms import best_detections

NAME = "google/owlvit-base-patch32"
_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)  # CLIP's
_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)
_best_detections = jax.jit(best_detections, static_argnames="limit")


class OwlVit:
    """Detects the given classes, with the same score threshold and NMS as Faster R-CNN."""

    def __init__(self, classes: Sequence[str]) -> None:
        with needing("torch", "finding boxes with OWL-ViT"):
            import torch
            import transformers

        transformers.logging.disable_progress_bar()
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
            model = transformers.OwlViTForObjectDetection.from_pretrained(
                NAME, use_safetensors=True
            )
        except OSError as error:
            raise SggError(f"cannot download {NAME} ({str(error).splitlines()[0]})") from error
        self._model = model.requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")
        prompts = [f"a photo of a {name.replace('_', ' ')}" for name in classes]
        longest = model.config.text_config.max_position_embeddings
        tokens = tokenizer(
            prompts, padding="max_length", truncation=True, max_length=longest, return_tensors="pt"
        ).to(model.device)
        # Embed the names once. The model's own forward pass would do it again for every photo.
        self._queries = model.owlvit.text_projection(model.owlvit.text_model(**tokens)[1])[None]
        self._lock = threading.Lock()

    def __call__(self, photo: Image.Image, scene: Scene, limit: int) -> Scene:
        model, side = self._model, self._model.config.vision_config.image_size
        resized = np.asarray(photo.resize((side, side), Image.Resampling.BICUBIC), np.float32)
        pixels = ((resized / 255 - _MEAN) / _DEVIATION).transpose(2, 0, 1)[None]
        with self._lock:
            maps = model.image_embedder(self._queries.new_tensor(pixels))[0]
            cells = maps.flatten(1, 2)
            scores = model.class_predictor(cells, self._queries)[0][0].sigmoid().cpu().numpy()
            centre, sides = np.split(model.box_predictor(cells, maps)[0].cpu().numpy(), 2, axis=1)
        size = np.array([scene.width, scene.height] * 2, np.float32)
        boxes = (np.hstack([centre - sides / 2, centre + sides / 2]) * size).clip(0, size - 1)
        with_background = np.pad(scores, ((0, 0), (1, 0)))
        chosen = jax.device_get(_best_detections(with_background, boxes[:, None], limit=limit))
        rows, labels, scores = (column[chosen.label > 0] for column in chosen)
        return replace(detected_scene(scene, boxes[rows]), labels=labels, scores=scores)
