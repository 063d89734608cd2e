"""The settings of each shipped model: as published, and as the :small preset has them.

Each is a list of changes to the defaults in `sgg_jax.config.schema`, which are the fusion paper's.
"""

from typing import Any

Changes = dict[str, Any]

_BENCHMARK: Changes = {"batch_size": 12}
PUBLISHED: dict[str, Changes] = {
    "motifs": _BENCHMARK,
    "vctree": _BENCHMARK,
    "vtranse": _BENCHMARK,
    "imp": {**_BENCHMARK, "optimizer.rate_per_image": 1e-3},
    "transformer": {
        "batch_size": 16,
        "steps": 16_000,
        "optimizer.rate_per_image": 1e-3,
        "optimizer.schedule": "milestones",
        "optimizer.milestones": (10_000,),
    },
    "kern": {
        "batch_size": 2,
        "steps": 720_000,  # 25 epochs of VG150
        "optimizer.name": "adamw",
        "optimizer.rate_per_image": 1e-5,
        "optimizer.epsilon": 1e-3,
        "optimizer.weight_decay": 0.0,
        "optimizer.max_decays": 2,
        "sampling.max_pairs": 256,
        "sampling.max_related": 64,
        "validation.every": 28_800,
    },
    "rescagcn": {
        "batch_size": 8,
        "steps": 108_000,  # 15 epochs of VG150
        "model.pair_dim": 1024,
        "optimizer.name": "adamw",
        "optimizer.rate_per_image": 1e-5,
        "optimizer.epsilon": 1e-3,
        "optimizer.weight_decay": 0.0,
        "optimizer.schedule": "milestones",
        "optimizer.milestones": (50_400, 86_400),
        "sampling.max_pairs": 256,
        "sampling.max_related": 64,
        "validation.every": 7200,
    },
}

# Chosen on validation data. A model takes only the keys that it reads.
SMALL: Changes = {
    "steps": 8000,
    "batch_size": 32,
    "model.hidden_dim": 64,
    "model.pair_dim": 256,
    "model.heads": 4,
    "model.object_layers": 1,
    "model.edge_layers": 1,
    "model.count_smoothing": 300.0,
    "model.auxiliary_weight": 0.1,
    "model.precision": "float32",
    "optimizer.name": "adamw",
    "optimizer.rate_per_image": 2e-4,
    "optimizer.epsilon": 1e-4,
    "optimizer.weight_decay": 0.1,
    "optimizer.warmup_steps": 100,
    "optimizer.schedule": "cosine",
    "validation.every": 500,
    # Where TDE trades recall for mean recall, its recall is best early in training, and would
    # choose a poor checkpoint. All models share the rule, so that they can be compared.
    "validation.effect": "none",
}
_SHORT: Changes = {"steps": 3000, "model.pair_dim": 128}
# These models have small gradients, which a large ε and weight decay would drown.
_GENTLE: Changes = {
    "optimizer.rate_per_image": 1e-4,
    "optimizer.epsilon": 1e-7,
    "optimizer.weight_decay": 0.03,
}
SMALL_BY_ENCODER: dict[str, Changes] = {
    **dict.fromkeys(PUBLISHED, _SHORT),
    "vtranse": {**_GENTLE, "steps": 6000},
    "imp": {**_GENTLE, "steps": 6000, "model.hidden_dim": 128, "model.rounds": 2},
    "kern": {
        **_GENTLE,
        "steps": 4000,
        "model.hidden_dim": 16,
        "model.rounds": 1,
        "model.count_pairs": "all",
        "model.count_smoothing": 100.0,
        "pum.training_samples": 2,  # the same loss in expectation; eight would triple the time
    },
}

# docs/results.md has the ablation behind this.
BEST: Changes = {
    "steps": 12_000,
    "batch_size": 32,
    "adjustment.enabled": True,
    "model.encoder": "transformer",
    "model.head": "mlp",
    "model.hidden_dim": 64,
    "model.heads": 4,
    "model.object_layers": 1,
    "model.edge_layers": 1,
    "model.pair_dim": 192,
    "model.pair_dropout": 0.4,
    "model.count_pairs": "all",
    "model.count_mixing": 0.15,
    "loss.predicates": "all",
    "optimizer.name": "adamw",
    "optimizer.rate_per_image": 1e-4,
    "optimizer.epsilon": 1e-7,
    "optimizer.weight_decay": 0.3,
    "optimizer.warmup_steps": 100,
    "optimizer.schedule": "cosine",
    "sampling.max_pairs": 32,
    "sampling.flips": True,
    "validation.every": 4000,
    "validation.effect": "none",
}
# For all of VG150 and features from photos. Scaled from the above, and not tuned.
BEST_AT_FULL_SIZE: Changes = {
    "steps": 36_000,
    "model.hidden_dim": 256,
    "model.pair_dim": 768,
    "optimizer.rate_per_image": 3e-5,
}

DEMO: Changes = {"steps": 600, "validation.every": 100}

REINFORCEMENT: dict[str, Changes] = {
    "paper": {"reinforcement.steps": 20_000},
    "small": {"reinforcement.steps": 500, "reinforcement.batch_size": 16},
    "demo": {"reinforcement.steps": 100, "reinforcement.batch_size": 16},
}
