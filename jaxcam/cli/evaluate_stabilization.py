"""`jaxcam eval stabilization`."""

import argparse
import json
import math
from pathlib import Path

from jaxcam.cli.video_options import add_read_options, parse_read_options
from jaxcam.errors import JaxcamError


def add_subparser(systems: "argparse._SubParsersAction") -> None:
    summary = "score stabilized videos against their source, or a directory of clips by category"
    parser = systems.add_parser("stabilization", help=summary, description=summary)
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="the shaky video, or a directory of clips")
    add("videos", type=Path, nargs="*", metavar="RESULT", help="SOURCE, stabilized by any program")
    add_result_option = parser.add_mutually_exclusive_group().add_argument
    add_result_option(
        "--results", type=Path, metavar="DIR", help="existing results for a directory of clips"
    )
    add_result_option(
        "--weights", help="to stabilize a directory of clips with: a shipped name or a file"
    )
    add(
        "-o",
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw angular velocities and space-time slices, as .png, .svg or .pdf",
    )
    add("--focal", type=float, metavar="PX", help="SOURCE's, for the plot; default: width / 1.27")
    add("--json", action="store_true", help="print every score as JSON, instead of the tables")
    add("--force", action="store_true", help="replace an existing plot")
    add_read_options(parser)
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    if options.focal is not None and not 0 < options.focal < math.inf:
        raise JaxcamError(f"--focal is a length in pixels above 0, got {options.focal:g}")
    if not options.source.exists():
        raise JaxcamError(f"{options.source} does not exist")
    if options.videos:
        if options.results or options.weights:
            raise JaxcamError(
                "--results and --weights are for a directory of clips, with no RESULT"
            )
        _score_videos(options)
    elif not options.source.is_dir():
        raise JaxcamError(f"name a stabilized video after {options.source} as its RESULT")
    elif options.plot:
        raise JaxcamError("--plot draws one SOURCE and its RESULT, not a directory of clips")
    else:
        _score_directory(options)
    return 0


def _score_videos(options: argparse.Namespace) -> None:
    from jaxcam.io.figures import check_figure_target, save_figure
    from jaxcam.stabilization.evaluation.report import format_score_tables, to_json_dict
    from jaxcam.stabilization.evaluation.scores import score_videos

    if options.plot:
        check_figure_target(options.plot, force=options.force)
    clips = score_videos(options.source, options.videos, parse_read_options(options))
    rows = [(str(clip.video.path), clip.scores) for clip in clips]
    if options.json:
        source, *results = ({"path": path, **to_json_dict(scores)} for path, scores in rows)
        print(json.dumps({"source": source, "results": results}, indent=1))
    else:
        print(format_score_tables(rows))
    if options.plot:
        from jaxcam.stabilization.evaluation.plot import plot_motion

        save_figure(plot_motion(clips, options.focal), options.plot, force=options.force)


def _score_directory(options: argparse.Namespace) -> None:
    from jaxcam.stabilization.evaluation.dataset import (
        ScorePair,
        aggregate_by_category,
        score_dataset,
    )
    from jaxcam.stabilization.evaluation.report import format_score_tables, to_json_dict

    def convert_pair(pair: ScorePair) -> dict:
        return {"source": to_json_dict(pair.source), "result": to_json_dict(pair.result)}

    clip_scores = score_dataset(
        options.source,
        results_directory=options.results,
        weights=options.weights,
        options=parse_read_options(options),
    )
    categories = aggregate_by_category(clip_scores)
    if options.json:
        clips = [
            {"name": clip.name, "category": clip.category, **convert_pair(pair)}
            for clip, pair in clip_scores.items()
        ]
        means = {name: convert_pair(pair) for name, pair in categories.items()}
        print(json.dumps({"categories": means, "clips": clips}, indent=1))
    else:
        rows = [
            (f"{name}, {role}", scores)
            for name, pair in categories.items()
            for role, scores in pair._asdict().items()
        ]
        print(format_score_tables(rows))
