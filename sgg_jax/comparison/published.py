"""Published results, and the test protocols that they hold for."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from sgg_jax.config.plugins import plug_ins
from sgg_jax.config.schema import Settings, Task
from sgg_jax.data.store.reading import Split
from sgg_jax.evaluation.matching import Protocol


class Published(NamedTuple):
    name: str
    source: str
    metrics: dict[str, float]
    task: Task = "predcls"


_TANG, _TDE = "Scene-Graph-Benchmark.pytorch", "Tang et al., 2020"
_BELAID, _YANG = "Belaid, 2020, from its logs", "Yang et al., 2021, on VGG16"
_PENET = "VL-Group/PENET"  # which applies relation NMS in PredCls and SGCls
_COLUMNS = {
    _PENET: ("R@100", "mR@100", "F@100"),
    _TANG: ("R@50", "R@100", "mR@50", "mR@100"),
    _TDE: ("R@50", "R@100", "mR@50", "mR@100"),
    _BELAID: ("R@50", "R@100", "mR@50", "mR@100", "ngR@100", "A@100"),
    # Its own rows pool mean recall. Those that it quotes from others do not.
    _YANG: ("R@100", "mR_pooled@50", "mR_pooled@100"),
    f"quoted by {_YANG}": ("R@100", "mR@50", "mR@100"),
}
# By source and model: the columns above in PredCls, SGCls and SGDet.
_VG150: dict[str, dict[str, Sequence[Sequence[float]]]] = {
    _PENET: {"penet": [(67.3, 33.5, 44.7), (40.2, 19.3, 26.1), (34.8, 14.3, 20.3)]},
    _TANG: {
        "imp": [(61.05, 63.06, 10.97, 11.77), (37.48, 38.5, 6.18, 6.53), (25.94, 31.15, 4.17, 5.3)],
        "motifs": [
            (65.18, 67.01, 14.79, 16.08),
            (38.92, 39.77, 8.28, 8.81),
            (32.78, 37.16, 6.75, 7.9),
        ],
        "transformer": [
            (65.55, 67.29, 16.3, 17.63),
            (40.18, 41.02, 10.09, 10.73),
            (33.04, 37.4, 8.13, 9.56),
        ],
        "vctree": [
            (65.42, 67.18, 16.74, 18.16),
            (46.67, 47.64, 11.81, 12.52),
            (31.93, 36.21, 7.44, 8.66),
        ],
    },
    _TDE: {
        "motifs sum": [(66.0, 67.9, 14.6, 15.8), (39.1, 39.9, 8.0, 8.5), (32.1, 36.9, 5.5, 6.8)],
        "motifs sum TDE": [
            (46.2, 51.4, 25.5, 29.1),
            (27.7, 29.9, 13.1, 14.9),
            (16.9, 20.3, 8.2, 9.8),
        ],
        "motifs gate": [(65.5, 67.4, 15.5, 16.8), (39.4, 40.1, 9.0, 9.5), (33.3, 37.8, 7.2, 8.5)],
        "motifs gate TDE": [
            (50.8, 55.8, 24.9, 28.3),
            (27.2, 29.5, 13.9, 15.2),
            (7.4, 8.4, 8.5, 9.9),
        ],
    },
    _BELAID: {
        "motifs sum TDE": [(35.83, 41.47, 24.66, 28.81, 61.48, 46.34)],
        "motifs gate TDE": [(44.48, 49.4, 25.86, 29.68, 66.99, 53.22)],
        "motifs dist TDE": [(60.05, 62.06, 14.29, 16.12, 80.31, 64.12)],
        "motifs mfb_gate TDE": [(37.05, 37.85, 15.31, 16.27, 52.36, 37.32)],
    },
    _YANG: {
        "imp PUM": [(61.8, 11.3, 12.3), (35.7, 6.4, 6.8), (25.0, 4.5, 5.5)],
        "smn PUM": [(67.5, 16.4, 18.1), (37.4, 9.4, 10.1), (30.6, 7.5, 8.6)],
        "kern PUM": [(67.5, 18.7, 20.4), (37.1, 9.9, 10.6), (29.8, 6.5, 7.4)],
        "vctree PUM": [(67.6, 19.0, 20.9), (38.1, 11.0, 11.9), (30.9, 7.1, 8.2)],
        "vctree HL": [(68.1, 17.9, 19.4), (38.8, 10.1, 10.8), (31.3, 6.9, 8.0)],
        "rescagcn": [(67.9, 18.3, 19.9), (38.7, 10.2, 11.1), (30.9, 7.9, 8.8)],
        "rescagcn PUM": [(68.3, 20.2, 22.0), (39.0, 11.9, 12.8), (31.3, 7.7, 8.9)],
    },
    f"quoted by {_YANG}": {
        "freq": [(62.2, 13.3, 15.8), (32.9, 6.8, 7.8), (30.1, 4.3, 5.6)],
        "kern": [(67.6, 17.7, 19.2), (37.4, 9.4, 10.0), (29.8, 6.4, 7.3)],
    },
}
_VRD = [
    Published("language priors", "Lu et al., 2016", {"predicate@50": 47.9}),
    Published("MATransE", "Gkanatsios et al., 2019", {"predicate@50": 56.1}),
]


def published_beside(
    models: Sequence[tuple[Settings, str]], split: Split, protocol: Protocol
) -> list[Published]:
    """For these settings and effects, if `split` is a whole public test split. It is known by its
    numbers of classes, and of scenes or relations."""
    classes = len(split.vocabulary.objects), len(split.vocabulary.predicates)
    if classes == (100, 70) and split.relation_counts.sum() == 7638:
        return _VRD if protocol == Protocol("predcls", vrd=1) else []
    if classes != (150, 50) or (split.relation_counts > 0).sum() != 26_446 or protocol.per_pair > 1:
        return []
    task = get_args(Task).index(protocol.task)
    return [
        Published(
            name + ", relation NMS" * protocol.relation_nms,
            source,
            dict(zip(_COLUMNS[source], table[name][task], strict=True)),
            protocol.task,
        )
        for name in dict.fromkeys(_described(*model) for model in models)
        for source, table in _VG150.items()
        if task < len(table.get(name, ()))
        and protocol.relation_nms == (source == _PENET and protocol.task != "sgdet")
    ]


def _described(settings: Settings, effect: str) -> str:
    model = settings.model
    words = {
        model.encoder: True,
        model.fusion: model.head == "causal",
        model.head: model.head == "mlp",
        effect.upper(): effect != "none",
        model.classifier: model.classifier != "own",
        "with a user's own part": bool(plug_ins(settings)),
        "HL": settings.reinforcement.steps > 0,
        "PUM": settings.pum.enabled,
    }
    return "freq" if model.head == "frequency" else " ".join(w for w in words if words[w])
