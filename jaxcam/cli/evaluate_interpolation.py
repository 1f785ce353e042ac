"""The `jaxcam eval interpolation` command."""

import argparse
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import jaxcam
from jaxcam.cli.batch_options import add_dtype_option
from jaxcam.cli.values import parse_positive_integer
from jaxcam.cli.video_options import add_read_options, parse_read_options

_SSIM_DEFINITION = "RIFE's: an 11x11x11 Gaussian window that spans the colour channels"


def add_subparser(systems: "argparse._SubParsersAction") -> None:
    summary = "score interpolated or extrapolated frames against held-out ones"
    parser = systems.add_parser("interpolation", help=summary, description=summary)
    add = parser.add_argument
    path_help = "Vimeo-90K, Middlebury, UCF101, a video, an image sequence, or a directory of those"
    add("path", type=Path, metavar="PATH", help=path_help)
    add("--extrapolate", action="store_true", help="predict each triplet's last frame")
    add(
        "--frames", type=parse_positive_integer, metavar="N", help="stop after predicting this many"
    )
    add("--quality", choices=("best", "fast"), default="best", help="default: best")
    add("--weights", help="a shipped name or a file")
    add_dtype_option(parser)
    add("--json", action="store_true", help="print the scores as JSON instead of a table")
    add_read_options(parser)
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.interpolation.evaluation import evaluate
    from jaxcam.interpolation.metrics import MAX_PSNR

    predict = jaxcam.extrapolate if options.extrapolate else partial(jaxcam.interpolate, t=0.5)
    model = partial(predict, quality=options.quality, weights=options.weights, dtype=options.dtype)
    layout, frames, scores = evaluate(
        options.path,
        model,
        extrapolate=options.extrapolate,
        frames=options.frames,
        **asdict(parse_read_options(options)),
    )
    task = "extrapolation" if options.extrapolate else "interpolation"
    if options.json:
        header = {"layout": layout, "task": task, "quality": options.quality, "frames": frames}
        tables = {name: row._asdict() for name, row in scores.items()}
        print(
            json.dumps({**header, "ssim_definition": _SSIM_DEFINITION, "scores": tables}, indent=1)
        )
        return 0
    print(f"## {options.path} ({layout}): {task} of {frames} frames, quality {options.quality}\n")
    print("|              | PSNR, dB | SSIM   | Mean error, levels |")
    print("| ------------ | -------- | ------ | ------------------ |")
    for name, row in scores.items():
        print(f"| {name:12} | {row.psnr:8.2f} | {row.ssim:6.4f} | {row.absolute_error:18.2f} |")
    print(f"\nSSIM is {_SSIM_DEFINITION}.")
    for name, row in scores.items():
        if row.exact_frames:
            print(f"{name}: {row.exact_frames} exact frames count as {MAX_PSNR:g} dB.")
    return 0
