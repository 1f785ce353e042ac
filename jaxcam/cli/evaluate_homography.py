"""`jaxcam eval homography`."""

import argparse
import json
from functools import partial
from pathlib import Path

from jaxcam.cli.batch_options import add_dtype_option
from jaxcam.cli.values import parse_positive_integer
from jaxcam.cli.video_options import add_read_options, parse_read_options
from jaxcam.io.markdown import format_table


def add_subparser(systems: "argparse._SubParsersAction") -> None:
    summary = "score estimated homographies against ground truth"
    parser = systems.add_parser("homography", help=summary, description=summary)
    add = parser.add_argument
    path_help = "CA-Unsupervised, HPatches, Oxford, or clips as textures; default: synthetic"
    add("path", nargs="?", type=Path, metavar="PATH", help=path_help)
    add(
        "--pairs",
        type=parse_positive_integer,
        metavar="N",
        help="default: all, or 100 synthetic ones",
    )
    stages = "both", "network", "refinement"
    add("--stages", nargs="+", choices=stages, default=["both"], help="one row each; default: both")
    add("--weights", help="a shipped name or a file")
    add_dtype_option(parser)
    add("--json", action="store_true", help="print the scores as JSON, instead of the table")
    add_read_options(parser)
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.homography.evaluation import evaluate_estimators
    from jaxcam.homography.inference import estimate_homography

    estimators = {
        stages: partial(
            estimate_homography, weights=options.weights, stages=stages, dtype=options.dtype
        )
        for stages in options.stages
    }
    layout, pair_count, scores = evaluate_estimators(
        options.path,
        estimators,
        max_pair_count=options.pairs,
        read_options=parse_read_options(options),
    )
    metric = "point matching error" if layout == "CA-Unsupervised" else "transfer error"
    if options.json:
        records = {name: row_scores._asdict() for name, row_scores in scores.items()}
        document = {"layout": layout, "metric": metric, "pairs": pair_count, "scores": records}
        print(json.dumps(document, indent=1))
        return 0
    baseline = scores["identity"]
    header = ["", *baseline.groups, "Mean", "Median", "ms", "Given up"]
    header += ["Mask IoU"] * (baseline.mask_iou is not None)
    rows = []
    for name, (groups, mean, median, milliseconds, rejected_count, mask_iou) in scores.items():
        errors = (f"{error:.3f}" for error in (*groups.values(), mean, median))
        iou = "" if mask_iou is None else f"{mask_iou:.3f}"
        rows.append([name, *errors, f"{milliseconds:.1f}", str(rejected_count), iou][: len(header)])
    source = f"{options.path} ({layout})" if options.path else "Synthetic scenes"
    title = f"{source}: {metric} of {pair_count} pairs, in pixels"
    print(f"## {title}\n\n{format_table(header, rows)}")
    return 0
