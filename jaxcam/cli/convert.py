"""`jaxcam convert`."""

import argparse
from pathlib import Path


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "convert a PyTorch checkpoint of the authors' HomoGAN to a file for --weights"
    parser = commands.add_parser("convert", help=summary, description=summary)
    add = parser.add_argument
    add("source", type=Path, metavar="CHECKPOINT", help="a .pth file; nothing in it is executed")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a .safetensors file")
    add("--force", action="store_true", help="overwrite an existing output")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.homography.conversion import convert_homogan_checkpoint

    convert_homogan_checkpoint(options.source, options.output, force=options.force)
    print(options.output)
    return 0
