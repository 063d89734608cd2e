"""Embeds class names with OWL-ViT's text tower."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from sgg_jax.errors import SggError
from sgg_jax.interop.conversion import Tensors
from sgg_jax.interop.vits import text_tower

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_START, _END = "<|startoftext|>", "<|endoftext|>"
_TEXTS_A_CALL = 64


def token_numbers(
    texts: Sequence[str], vocabulary: Path, merges: Path, length: int
) -> Int[np.ndarray, "texts length"]:
    """Splits each text as CLIP does. It is cut off, or padded with zeros."""
    try:
        model = models.BPE.from_file(str(vocabulary), str(merges), end_of_word_suffix="</w>")
    except Exception as error:  # the library raises no narrower kind
        raise SggError(f"{vocabulary} and {merges.name}: cannot be read ({error})") from None
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    start, end = map(tokenizer.token_to_id, (_START, _END))
    numbers = np.zeros((len(texts), length), np.int32)
    for row, text in zip(numbers, texts, strict=True):
        found: Any = [start, *tokenizer.encode(text).ids[: length - 2], end]
        row[: len(found)] = found
    return numbers


def embedded_names(
    names: Sequence[str], tensors: Mapping[str, np.ndarray], vocabulary: Path, merges: Path
) -> Float[np.ndarray, "names width"]:
    tower, params = text_tower(Tensors(tensors))
    prompts = [f"a photo of a {name.replace('_', ' ')}" for name in names]
    numbers = token_numbers(prompts, vocabulary, merges, len(params["positions"]))
    calls = np.resize(numbers, (-(-len(names) // _TEXTS_A_CALL), _TEXTS_A_CALL, numbers.shape[1]))
    embed, variables = jax.jit(tower.apply), jax.device_put({"params": params})
    return np.concatenate([embed(variables, texts) for texts in calls])[: len(names)]
