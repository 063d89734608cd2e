"""Embeds class names with OWL-ViT's text tower."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from sgg_jax.errors import SggError, located
from sgg_jax.features.hub import mapped_safetensors, model_file
from sgg_jax.interop.conversion import Tensors
from sgg_jax.interop.vits import text_tower

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_START, _END = "<|startoftext|>", "<|endoftext|>"
_TOKENIZER_FILES = "vocab.json", "merges.txt"
_TEXTS_A_CALL = 16


def read_tokenizer(vocabulary: Path, merges: Path) -> Tokenizer:
    """Returns a tokenizer that splits text as CLIP does."""
    try:
        model = models.BPE.from_file(str(vocabulary), str(merges), end_of_word_suffix="</w>")
    except Exception as error:  # the library raises no narrower kind
        raise SggError(f"{vocabulary} and {merges.name}: cannot be read ({error})") from None
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return tokenizer


def token_numbers(
    texts: Sequence[str], tokenizer: Tokenizer, length: int
) -> Int[np.ndarray, "texts length"]:
    """Returns each text's tokens, cut off or padded with zeros."""
    start, end = map(tokenizer.token_to_id, (_START, _END))
    numbers = np.zeros((len(texts), length), np.int32)
    for row, text in zip(numbers, texts, strict=True):
        found: Any = [start, *tokenizer.encode(text).ids[: length - 2], end]
        row[: len(found)] = found
    return numbers


class NameEncoder:
    """Returns each name's embedding, of length one. The weights are read on the first call."""

    def __init__(self, model: str = "owlvit") -> None:
        """`model` is a name on the hub, or a .safetensors file with its tokenizer beside it."""
        self._model, self._lock = model, threading.Lock()

    def __call__(self, names: Sequence[str]) -> Float[np.ndarray, "names width"]:
        with self._lock:
            embed, tokenizer, length = self._loaded
        prompts = [f"a photo of a {name.replace('_', ' ')}" for name in names]
        numbers = token_numbers(prompts, tokenizer, length)
        calls = np.resize(numbers, (-(-len(names) // _TEXTS_A_CALL), _TEXTS_A_CALL, length))
        vectors = np.concatenate([embed(texts) for texts in calls])[: len(names)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    @cached_property
    def _loaded(self) -> tuple[Callable[..., Any], Tokenizer, int]:
        path, *files = (model_file(self._model, name) for name in (None, *_TOKENIZER_FILES))
        with located(path):
            tower, params = text_tower(Tensors(mapped_safetensors(path)))
        embed = partial(jax.jit(tower.apply), jax.device_put({"params": params}))
        return embed, read_tokenizer(*files), len(params["positions"])
