"""The encoders by their name in a config."""

from sgg_jax.models.encoders.imp import Imp
from sgg_jax.models.encoders.kern import Kern
from sgg_jax.models.encoders.motifs import Motifs
from sgg_jax.models.encoders.rescagcn import ResCagcn
from sgg_jax.models.encoders.transformer import Transformer
from sgg_jax.models.encoders.vctree import VcTree
from sgg_jax.models.encoders.vtranse import VTransE
from sgg_jax.models.interface import Encoder

ENCODERS: dict[str, type[Encoder]] = {
    "motifs": Motifs,
    "vctree": VcTree,
    "transformer": Transformer,
    "vtranse": VTransE,
    "imp": Imp,
    "kern": Kern,
    "rescagcn": ResCagcn,
}
