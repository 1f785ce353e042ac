"""`jaxcam eval focus`."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcam.cli.focus import add_log_options, read_recording
from jaxcam.cli.values import parse_positive_integer
from jaxcam.errors import JaxcamError

if TYPE_CHECKING:
    from jaxcam.focus.evaluation import Comparison

_DEFAULT_SCENE_COUNT = 16


def add_subparser(systems: "argparse._SubParsersAction") -> None:
    summary = "compare lens smoothers on simulated scenes, or on real stacks and logs"
    parser = systems.add_parser("focus", help=summary, description=summary)
    add = parser.add_argument
    stack_help = "a directory of one scene's focal stacks"
    add("--stack", type=Path, action="append", default=[], metavar="DIR", help=stack_help)
    face_help = "the face's box, in fractions of the frame"
    add("--face", type=float, nargs=4, metavar=("L", "T", "R", "B"), help=face_help)
    add("--log", type=Path, action="append", default=[], metavar="LOG", help="a real lens log")
    add_log_options(parser)
    scenes_help = f"scenes to simulate; default: {_DEFAULT_SCENE_COUNT}, or none with real data"
    add("--scenes", type=parse_positive_integer, metavar="N", help=scenes_help)
    frames_help = "frames per simulated scene; default: 600"
    add("--frames", type=parse_positive_integer, default=600, metavar="N", help=frames_help)
    controller_help = "climb (default; held out from training), peak, phase, scan or wobble"
    add("--controller", default="climb", help=controller_help)
    add("--weights", help="a shipped name or a file; default: focus")
    plot_help = "plot every method's trade-off, as .png, .svg or .pdf"
    add("-o", "--plot", type=Path, metavar="FILE", help=plot_help)
    add("--json", action="store_true", help="print every score as JSON instead of tables")
    add("--force", action="store_true", help="overwrite an existing plot")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.focus.plots import plot_tradeoffs
    from jaxcam.focus.report import convert_to_json, format_ablation_tables, format_summary_table
    from jaxcam.io.figures import check_figure_target, save_figure

    if options.plot:
        check_figure_target(options.plot, force=options.force)
    _check_options(options)
    sections = _run_comparisons(options)
    if options.json:
        print(json.dumps({title: convert_to_json(sections[title]) for title in sections}, indent=1))
    else:
        for title, comparisons in sections.items():
            error_heading = "Distance from the log, D" if "log" in comparisons else "Focus error, D"
            summary = format_summary_table(comparisons, error_heading)
            print(f"## {title}\n\n{summary}\n\n{format_ablation_tables(comparisons)}\n")
    if options.plot:
        panels = {
            f"{title[:40]}\n{name}": comparison.scores
            for title, comparisons in sections.items()
            for name, comparison in comparisons.items()
        }
        save_figure(plot_tradeoffs(panels), options.plot, force=options.force)
    return 0


def _check_options(options: argparse.Namespace) -> None:
    from jaxcam.config import suggest_name
    from jaxcam.focus.config import CONTROLLER_NAMES

    if options.controller not in CONTROLLER_NAMES:
        hint = suggest_name(options.controller, CONTROLLER_NAMES)
        raise JaxcamError(f"unknown controller {options.controller!r}; {hint}")
    if (face := options.face) and not (0 <= face[0] < face[2] <= 1 and 0 <= face[1] < face[3] <= 1):
        raise JaxcamError(f"--face takes left, top, right and bottom from 0 to 1, got {face}")


def _run_comparisons(options: argparse.Namespace) -> dict[str, dict[str, "Comparison"]]:
    """Returns the comparisons of each data source, by section title."""
    from tqdm import trange

    from jaxcam.focus.evaluation import build_methods, compare_on_log, compare_on_scenes
    from jaxcam.focus.scenes import DIOPTRES
    from jaxcam.focus.trials import measure_stack_directory, render_test_scene

    methods, controller, sections = build_methods(options.weights), options.controller, {}
    for path in options.log:
        comparison = compare_on_log(read_recording(path, options), methods)
        sections[f"Real log {path}"] = {"log": comparison}
    for directory in options.stack:
        scene, dioptres = measure_stack_directory(directory, options.face)
        title = f"Real stack {directory}, {controller} controller"
        sections[title] = compare_on_scenes([scene], dioptres, controller, methods)
    if scene_count := options.scenes or (0 if sections else _DEFAULT_SCENE_COUNT):
        indices = trange(scene_count, desc="rendering", unit="scene", disable=None, leave=False)
        scenes = [render_test_scene(index, options.frames).block_until_ready() for index in indices]
        title = f"{scene_count} simulated scenes, {controller} controller"
        sections[title] = compare_on_scenes(scenes, DIOPTRES, controller, methods)
    return sections
