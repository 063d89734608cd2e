"""Configs: the shipped ones, users' own, and those that are refused."""

import jax
import pytest
from helpers import ROOT, SHIPPED, tiny_config

import sgg_jax
from sgg_jax import SggError
from sgg_jax.config.loading import fusion_config, overridden, settings_from
from sgg_jax.config.schema import flattened
from sgg_jax.fusion import FUSIONS


@pytest.mark.parametrize("task", ["predcls", "sgdet"])
@pytest.mark.parametrize(
    "name", [n for n in SHIPPED if n.startswith(("imp", "smn", "kern", "vctree", "rescagcn"))]
)
def test_the_uncertainty_papers_rows_have_its_protocol(name, task):
    settings = settings_from(overridden(sgg_jax.load_config(f"{name}:vgg"), {"task": task}))
    assert (settings.finetune, settings.sampling.flips) == ("heads", True)
    assert (settings.model.roi_rate, settings.pum.enabled) == (0.1, name.endswith("_pum"))
    rules = settings.sgdet.pairs, settings.sgdet.max_pairs, settings.sgdet.matches
    assert rules == (("overlapping", 64, 1) if task == "sgdet" else ("all", None, 4))
    assert settings_from(sgg_jax.load_config("freq:vgg")).finetune == "none"


@pytest.mark.parametrize("preset", ["paper", "small", "demo"])
@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_config_is_valid(name, preset):
    settings = settings_from(sgg_jax.load_config(f"{ROOT}/configs/{name}.py:{preset}"))
    assert settings == settings_from(sgg_jax.load_config(f"{name}:{preset}"))
    assert (settings.data == ":demo") == (preset == "demo")
    assert settings.pum.enabled == name.endswith("_pum")
    assert (settings.reinforcement.steps > 0) == name.endswith("_hl")
    base = name.removesuffix("_pum").removesuffix("_hl")
    if base in FUSIONS:
        assert (settings.model.fusion, settings.effect) == (base, "tde")
    elif base not in ("freq", "best", "mlp", "photos"):
        assert (settings.model.encoder, settings.effect) == (base, "none")
    twin = flattened(settings_from(sgg_jax.load_config(f"{base}:{preset}")))
    differences = {key for key, value in flattened(settings).items() if value != twin[key]}
    allowed = "pum.enabled", "pum.training_samples", "reinforcement."
    assert all(key.startswith(allowed) for key in differences)


def test_no_preset_means_the_papers_settings():
    settings = flattened(settings_from(sgg_jax.load_config("dist")))
    paper = {
        "data": "data/vg150", "task": "predcls", "batch_size": 64, "steps": 50_000,
        "validation.every": 2000, "model.hidden_dim": 512, "model.pair_dim": 4096,
        "model.auxiliary_weight": 1, "model.count_smoothing": 0, "optimizer.name": "sgd",
        "sampling.max_pairs": 1024, "sampling.max_related": 256,
    }  # fmt: skip
    assert paper.items() <= settings.items()


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/training.md").read_text()
    own = {key for name in SHIPPED for key in flattened(settings_from(sgg_jax.load_config(name)))}
    assert "model.rounds" in own
    assert [key for key in own if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dist", {"stpes": 5}, "unknown config key 'stpes'; did you mean 'steps'"),
        ("dist", {"fusion": "sum"}, "did you mean 'model.fusion'"),
        ("dist", {"steps": "many"}, "steps cannot be 'many'"),
        ("dist", {"batch_size": 0}, "batch_size cannot be 0: .*>= 1"),
        ("dist", {"task": "predcl"}, "choose from predcls, sgcls, sgdet"),
        ("dist", {"optimizer.rate_per_image": "nan"}, "cannot be 'nan'"),
        ("dist", {"model.encoder": "motif"}, "unknown encoder 'motif'; choose from motifs, "),
        ("dist", {"model.hiden_dim": 8}, "would be ignored.* Did you mean 'model.hidden_dim'"),
        ("dist", {"model.hidden_dim": "wide"}, "model.hidden_dim cannot be 'wide'"),
        ("dist", {"model.count_smoothing": "nan"}, "model.count_smoothing cannot be 'nan'"),
        ("dist", {"loss.gamma": 2}, "cross_entropy does not use it"),
        ("dist", {"model.head": "math:sqrt"}, "must be a subclass of flax.linen.Module"),
        ("kern", {"model.word_vectors": "glove.txt"}, "kern with the own head .* does not use it"),
        ("motifs", {"model.encoder": "vtranse"}, "vtranse has no head of its own"),
        ("motifs", {"effect": "tde"}, "an effect needs the causal head"),
        ("motifs", {"model.fusion": "gate"}, "motifs with the own head in predcls does not use it"),
        ("motifs", {"pum.samples": 4}, "pum.enabled is false"),
        ("motifs", {"reinforcement.steps": 9}, "only VCTree has a tree"),
        ("motifs", {"optimizer.milestones": "[9]"}, "the plateau schedule does not read it"),
        ("imp", {"model.pair_dim": 64}, "pair_dim = 64 would be ignored"),
        ("vctree", {"model.hidden_dim": 7}, "must be even"),
        ("transformer", {"model.heads": 7}, "must divide model.hidden_dim"),
        ("freq", {"pum.enabled": "true"}, "would be ignored: FREQ"),
        ("dist", {"model.fusion": "mix"}, "unknown fusion 'mix'; choose from sum, gate"),
        ("dist", {"model.fusion": "nowhere:mix"}, "cannot import 'nowhere:mix'"),
        ("dist", {"model.fusion": "math:sqrt"}, "two, three or four arrays"),
        ("dist", {"model.fusion": lambda c, v, z: c}, "top-level `def`"),
        (
            "dist",
            {"model.fusion": "mfb", "model.merge_blocks": 3},
            "merge_blocks = 3 would be ignored",
        ),
        ("dist", {"model.merge_dim": 64}, "merge_dim = 64 would be ignored"),
        ("dist", {"model.dropout": 0.5}, "dropout = 0.5 would be ignored"),
        (
            "dist",
            {"effect": "none", "effect_baseline": "zeros"},
            "effect_baseline = 'zeros' would be ignored",
        ),
        ("freq", {"effect": "tde"}, "effect = 'tde' would be ignored: FREQ"),
        ("freq", {"model.fusion": "gate"}, "would be ignored: FREQ"),
        ("motifs", {"model.count_mixing": 0.1}, "count_mixing = 0.1 would be ignored"),
        ("motifs", {"adjustment.strength": 0.5}, "adjustment.enabled is false"),
        ("best", {"adjustment.strength": 0.5, "adjustment.metric": "mR@50"}, "strength is given"),
        ("dist", {"task": "sgdet", "validation.metric": "A@100"}, "needs the true boxes"),
        ("dist", {"optimizer.schedule": "milestones"}, "needs optimizer.milestones"),
        ("transformer", {"steps": 10_000}, r"\[10000\] must lie between .*steps = 10000"),
        ("transformer", {"optimizer.milestones": "[499]"}, "the end of the warm-up"),
        ("transformer", {"optimizer.milestones": "[900, 900]"}, "has a step twice"),
        ("dist:tiny", {}, "unknown preset 'tiny'"),
        ("dust", {}, "unknown config 'dust'"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(name, changes, message):
    with pytest.raises(SggError, match=message):
        settings_from(overridden(sgg_jax.load_config(name), changes))


def test_a_change_drops_what_the_configs_file_set_for_the_replaced_part():
    changes = {"model.encoder": "imp", "model.head": "own", "optimizer.schedule": "constant"}
    settings = settings_from(overridden(sgg_jax.load_config("dist:small"), changes))
    assert (settings.effect, settings.model.fusion) == ("none", "sum")
    assert settings.model.options == {
        "hidden_dim": 64, "embed_dim": None, "label_embeddings": None, "rounds": 3,
    }  # fmt: skip


@pytest.mark.parametrize(("name", "rate"), [("motifs", 0.2), ("transformer", 0.1)])
def test_none_stands_for_a_parts_default(name, rate):
    config = overridden(sgg_jax.load_config(name), {"task": "sgcls", "model.dropout": "None"})
    assert settings_from(config).model.dropout == rate


def test_text_from_a_command_line_takes_the_keys_type():
    changes = {
        "steps": "1e3",
        "model.embed_dim": "50",
        "optimizer.weight_decay": ".5",
        "data": "7",
        "model.word_vectors": "None",
    }
    settings = settings_from(overridden(sgg_jax.load_config("sum"), changes))
    assert [flattened(settings)[key] for key in changes] == [1000, 50, 0.5, "7", None]


@pytest.mark.usefixtures("only_one_device")
@pytest.mark.parametrize(
    "fusion",
    ["mfh", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gate", "two_input_dist"))],
)
@pytest.mark.slow
def test_each_kind_of_fusion_trains_all_its_weights(store, tmp_path, one_device, fusion):
    changes = {"model.fusion": fusion, "validation.effect": "none"}
    changes |= {} if fusion == "gate" else {"model.merge_dim": 16}
    early, late = (
        sgg_jax.train(
            tiny_config(
                store,
                {**changes, "steps": steps, "validation.every": 999, "optimizer.weight_decay": 0},
            ),
            tmp_path,
            one_device,
        )
        for steps in (1, 200)
    )
    assert (early.step, late.step) == (1, 200)
    assert all(
        jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), early.params, late.params))
    )
    # On the training scenes, as so few are soon overfitted.
    before, after = (run.evaluate("train", effect="none").metrics["R@100"] for run in (early, late))
    assert after > before + 10


@pytest.mark.parametrize("preset", ["small", "demo"])
def test_the_small_presets_all_choose_their_checkpoint_by_one_rule(preset):
    configs = [sgg_jax.load_config(f"{name}:{preset}") for name in SHIPPED if name != "freq"]
    found = map(settings_from, [*configs, fusion_config("sgg_jax.fusion:sum_fusion", preset)])
    rules = {(s.validation.metric, s.validation.effect) for s in found}
    assert rules == {("R@100", "none")}
