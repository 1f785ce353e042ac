"""`jaxcam export`."""

import argparse
from pathlib import Path

from jaxcam.cli.batch_options import add_dtype_option
from jaxcam.cli.values import parse_size

_OPTION_NAMES = "dtype", "quality", "streaming", "fps", "strength", "steps_per_dioptre", "step"


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "write a model as a jax.export artifact, with its weights and a symbolic batch"
    parser = commands.add_parser("export", help=summary, description=summary)
    add = parser.add_argument
    system_help = "interpolation, homography, focus, or your own as package.module:SPEC"
    add("system", metavar="SYSTEM", help=system_help)
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    size_help = "of the frames; default: 448x256 for interpolation, 640x360 for homography"
    add("--size", type=parse_size, metavar="WxH", help=size_help)
    add("--weights", help="a shipped name or a file")
    platforms_help = "any of cpu, cuda, rocm and tpu; default: cpu cuda tpu"
    add("--platforms", nargs="+", metavar="NAME", help=platforms_help)
    add_dtype_option(parser)
    add("--force", action="store_true", help="overwrite an existing output")
    add = parser.add_argument_group("interpolation").add_argument
    add("--quality", choices=("best", "fast"), help="default: best")
    add = parser.add_argument_group("focus").add_argument
    streaming_help = "export the step for one frame, instead of whole clips"
    add("--streaming", action="store_true", default=None, help=streaming_help)
    add("--fps", type=float, metavar="RATE", help="default: 30")
    add("--strength", type=float, help="from 0, which follows quickly, to 1; default: 0.5")
    add("--steps-per-dioptre", type=float, metavar="N", help="for positions in motor steps")
    add("--step", type=float, help="quantize the result to multiples of this")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.export import DEFAULT_PLATFORMS, export_model
    from jaxcam.io.outputs import wrap_write_errors, write_atomically
    from jaxcam.registry import find_weights_file, resolve_model, resolve_system

    system = resolve_system(options.system).name
    model = resolve_model(system, options.weights)
    inputs = [find_weights_file(options.weights or system)]
    settings = {name: getattr(options, name) for name in _OPTION_NAMES}
    with write_atomically(options.output, force=options.force, inputs=inputs) as path:
        platforms = options.platforms or DEFAULT_PLATFORMS
        exported = export_model(model, options.size, platforms, **settings)
        with wrap_write_errors(options.output):
            path.write_bytes(exported.serialize())
    signature = (", ".join(map(str, avals)) for avals in (exported.in_avals, exported.out_avals))
    print(f"{options.output}: {' -> '.join(signature)}, for {', '.join(exported.platforms)}")
    return 0
