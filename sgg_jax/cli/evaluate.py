"""Score a run, or any tool's predictions file."""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import sgg_jax
from sgg_jax._internal.outputs import write_json
from sgg_jax._internal.result_files import check_outputs
from sgg_jax.cli.flags import add_model_flags, add_protocol_flags, seeds
from sgg_jax.config.schema import Baseline, Subtract, Task

if TYPE_CHECKING:
    from sgg_jax.evaluation.metrics import Evaluation

_log = logging.getLogger(__name__)


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--workdir", metavar="RUN", help="a run folder, or `shipped`")
    source.add_argument("--predictions", metavar="FILE", help="one predicted graph per line")
    parser.add_argument("--zero-shot", metavar="FILE", help="a JSON list of zero-shot triples")
    add_protocol_flags(parser.add_argument)
    parser.add_argument("--per-predicate", action="store_true", help="print recall per predicate")
    parser.add_argument("--json", metavar="OUT", type=Path, help="also write the results as JSON")
    add = parser.add_argument_group("with --workdir").add_argument
    for_runs = [
        add("--data", metavar="STORE", help="default: the training store"),
        add("--photos", metavar="DATASET", help="for SGDet: the store's dataset, if it has moved"),
        add("--split", help="default: test"),
        *add_model_flags(add),
        add("--effect-baseline", choices=get_args(Baseline), help="what replaces the features"),
        add("--effect-subtract", choices=get_args(Subtract), help="what the effect subtracts"),
        add("--curve", action="store_true", help="also score every strength of logit adjustment"),
        add("--unfinished", action="store_true", help="score a run that stopped early"),
        add("--batch-size", type=int, help="images at a time, over all devices"),
        add("--seeds", type=seeds, metavar="0,1,2", help="inference seeds; adds oracle recall"),
        add("--save-predictions", metavar="FILE", help="also write a predictions file"),
        add("--save-uncertainty", metavar="FILE", help="also write entropies and alternatives"),
    ]
    add = parser.add_argument_group("with --predictions").add_argument
    for_files = [
        add("--annotations", metavar="FILE", help="the true scenes, one per line"),
        add("--task", choices=get_args(Task), type=str.lower),
        add("--vocabulary", metavar="FILE", help="default: the one beside the annotations"),
    ]
    flags = parser.parse_args(argv)
    is_run = flags.workdir is not None
    for action in for_files if is_run else for_runs:
        if getattr(flags, action.dest) != action.default:
            mode = "--workdir" if is_run else "--predictions"
            parser.error(f"{action.option_strings[0]} would be ignored with {mode}")
    if not is_run and not (flags.annotations and flags.task):
        parser.error("--predictions needs --annotations and --task")
    if flags.batch_size is not None and flags.batch_size < 1:
        parser.error("--batch-size must be at least 1")
    check_outputs(
        [
            (flags.json, "scores"),
            (flags.save_predictions, "predictions"),
            (flags.save_uncertainty, "uncertainty"),
        ],
        (flags.predictions, flags.annotations, flags.vocabulary, flags.zero_shot),
    )
    if is_run:
        _report(*_score_run(flags), flags)
    else:
        options = (
            "predictions",
            "annotations",
            "task",
            "vocabulary",
            "zero_shot",
            "vrd",
            "protocol",
            "relation_nms",
        )
        evaluation = sgg_jax.evaluate_predictions(**{key: getattr(flags, key) for key in options})
        _report(evaluation, {"task": flags.task}, flags)


def _score_run(flags: Namespace) -> tuple[Evaluation, dict[str, object]]:
    run = sgg_jax.load_run(flags.workdir, flags.fusion, trust_code=flags.trust_code)
    effect = run.effect(flags.effect, flags.effect_baseline, flags.effect_subtract)
    if flags.adjustment is not None:
        run = run.adjusted(flags.adjustment, effect, flags.data)
    split = flags.split or "test"
    evaluation = run.evaluate(
        split,
        data=flags.data,
        photos=flags.photos,
        vrd=flags.vrd,
        protocol=flags.protocol,
        relation_nms=flags.relation_nms,
        effect=effect,
        zero_shot=flags.zero_shot,
        batch_size=flags.batch_size,
        seeds=flags.seeds,
        curve=flags.curve,
        save_predictions=flags.save_predictions,
        save_uncertainty=flags.save_uncertainty,
        unfinished=flags.unfinished,
    )
    strength = run.strength(effect, flags.data)
    return evaluation, {
        "task": run.config.task,
        "split": split,
        "effect": effect.kind,
        **({"fusion": flags.fusion} if flags.fusion else {}),
        **({"adjustment": strength} if strength else {}),
        "step": run.step,
        **({"unfinished_at": run.stopped_at} if run.stopped_at else {}),
    }


def _report(evaluation: Evaluation, about: dict[str, object], flags: Namespace) -> None:
    from sgg_jax.report.tables import curve_table, metrics_table, oracle_table, predicates_table

    about |= {"predicates_per_pair": flags.vrd} if flags.vrd else {}
    about |= {"protocol": flags.protocol} if flags.protocol != "visual-genome" else {}
    about |= {"relation_nms": True} if flags.relation_nms else {}
    if flags.json:  # first, since printing fails if a pipe has been closed
        write_json(flags.json, about | {k: v for k, v in vars(evaluation).items() if v is not None})
    print(", ".join(f"{key} {value}" for key, value in about.items()), end="")
    print(f": {evaluation.images:,} images\n{metrics_table(evaluation)}")
    if evaluation.oracle_recall:
        print(f"\n{oracle_table(evaluation)}")
    if evaluation.adjustment_curve:
        print(f"\n{curve_table(evaluation.adjustment_curve)}")
    if flags.per_predicate:
        print(f"\n{predicates_table(evaluation)}")
    if evaluation.images_without_triples:
        _log.warning(
            "%d images have no prediction, and score zero", evaluation.images_without_triples
        )
