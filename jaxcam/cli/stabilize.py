"""`jaxcam stabilize`."""

import argparse
import logging
from dataclasses import asdict, fields
from pathlib import Path

from jaxcam.cli.batch_options import (
    add_batch_options,
    add_dtype_option,
    collect_single_entries,
    is_directory_output,
    run_jobs,
)
from jaxcam.cli.values import parse_size
from jaxcam.cli.video_options import (
    add_read_options,
    add_video_options,
    build_video_jobs,
    get_video_target,
    list_clip_files,
    parse_read_options,
)
from jaxcam.errors import JaxcamError
from jaxcam.jobs.job import Job, JobResult

_WARPS_SUFFIX = ".warps.npz"


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "stabilize shaky videos"
    parser = commands.add_parser("stabilize", help=summary, description=summary)
    sources = "a video, a directory of videos, or a directory of images"
    parser.add_argument("sources", nargs="*", type=Path, metavar="VIDEO", help=sources)
    add_video_options(parser)
    parser.add_argument(
        "--crop",
        type=float,
        help="fraction of the width and height to keep, such as 0.9; default: adaptive",
    )
    parser.add_argument(
        "--fps", type=float, help="frame rate of a directory of images; default: 30"
    )
    add = parser.add_argument
    add(
        "--strength",
        type=float,
        default=1.0,
        help="of the smoothing, from 0 (off) to 4; default: 1",
    )
    add("--tripod", action="store_true", help="keep the view fixed, as far as the crop allows")
    add_network_option = parser.add_mutually_exclusive_group().add_argument
    add_network_option(
        "--weights", help="the network: a shipped name or a file; default: stabilization"
    )
    add_network_option(
        "--no-network", dest="weights", action="store_const", const=False, help="run no network"
    )
    add_dtype_option(parser)
    group = parser.add_argument_group(
        "gyro", "a .gcsv beside the video, or a track in it, is detected automatically"
    )
    add_gyro_option = group.add_mutually_exclusive_group().add_argument
    add_gyro_option("--gyro", type=Path, metavar="LOG", help="on any clock and about any axes")
    add_gyro_option(
        "--no-gyro", dest="gyro", action="store_const", const=False, help="use the flow alone"
    )
    add = group.add_argument
    add("--lens", type=Path, metavar="PROFILE", help="Gyroflow's JSON; default: estimated")
    add("--no-flow", dest="flow", action="store_false", help="once synced, use the gyro alone")
    _add_view_options(parser)
    _add_result_options(parser)
    add_read_options(parser)
    add_batch_options(parser, list_format="a video or a directory")
    parser.set_defaults(run=run_command)


def _add_view_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the output's view").add_argument
    add("--horizon-lock", action="store_true", help="level the horizon, by the accelerometer")
    add("--undistort", action="store_true", help="straighten a fisheye, by --lens or the gyro")
    add("--size", type=parse_size, metavar="WxH", help="as displayed; default: the input's")


def _add_result_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("other results").add_argument
    add("--compare", action="store_true", help="show the input to the left of the result")
    # Batch records of `interpolate` have always hashed the names `factor` and `slow`.
    add(
        "--factor", dest="rate_factor", type=float, metavar="N", help="multiply the frame rate by N"
    )
    add("--slow", dest="slowdown", type=float, metavar="N", help="make the video N times as long")
    add(
        "--save-warps",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE.npz",
        help=f"write each frame's map; with a directory for -o, omit FILE to get *{_WARPS_SUFFIX}",
    )
    add(
        "--apply-warps",
        type=Path,
        metavar="FILE.npz",
        help="apply saved maps to another copy of their video, instead of analyzing it",
    )


def run_command(options: argparse.Namespace) -> int:
    jobs = _add_warps_targets(build_video_jobs(collect_single_entries(options), options), options)
    read_options = parse_read_options(options)

    from jaxcam.composition import check_options, stabilize_video
    from jaxcam.stabilization.options import StabilizationOptions
    from jaxcam.stabilization.sidecars import SidecarFinder

    settings = {field.name: getattr(options, field.name) for field in fields(StabilizationOptions)}
    # An invalid value is reported once, instead of for every job.
    retiming = check_options(
        StabilizationOptions(**settings),
        factor=options.rate_factor,
        slow=options.slowdown,
        saves_warps=bool(options.save_warps),
        applies_warps=bool(options.apply_warps),
    )
    sidecars = SidecarFinder(False if options.apply_warps else options.gyro, options.lens)

    # The gyro calibration is logged at this level.
    logging.getLogger("jaxcam.stabilization").setLevel(logging.INFO)

    def convert_clip(job: Job) -> JobResult:
        target = get_video_target(job, options)
        shots = stabilize_video(
            job.sources[0],
            target,
            **settings,
            **asdict(read_options),
            save_warps=job.targets[1] if options.save_warps else None,
            apply_warps=options.apply_warps,
            compare=options.compare,
            factor=options.rate_factor,
            slow=options.slowdown,
            codec=options.codec,
            crf=options.crf,
            preset=options.preset,
            fps=options.fps,
            keep_location=options.keep_location,
            force=job.force,
            progress=job.progress,
        )
        frame_count = shots[-1].stop
        crop = sum(shot.crop * (shot.stop - shot.start) for shot in shots) / frame_count
        cuts = f" in {len(shots)} shots" if len(shots) > 1 else ""
        frames = f"{frame_count} frame{'s' * (frame_count > 1)}"
        ratio = (
            f", interpolated {float(retiming.factor * retiming.slowdown):g}x" if retiming else ""
        )
        return JobResult(f"{target}: {frames}{cuts}, crop {crop:.3f}{ratio}")

    warps_files = [options.apply_warps] if options.apply_warps else []
    return run_jobs(
        options,
        jobs,
        convert_clip,
        system="stabilization",
        is_batch=is_directory_output(options.output),
        list_inputs=lambda job: [*list_clip_files(job), *sidecars.find_sidecars(job.sources[0])],
        shared_inputs=[*sidecars.list_option_files(), *warps_files],
    )


def _add_warps_targets(jobs: list[Job], options: argparse.Namespace) -> list[Job]:
    """Appends the file of `--save-warps` to each job's targets."""
    if not options.save_warps:
        return jobs
    is_named = isinstance(options.save_warps, Path)
    if is_named and is_directory_output(options.output):
        raise JaxcamError(
            f"--save-warps {options.save_warps} needs a file for -o; omit the name to write "
            f"*{_WARPS_SUFFIX} beside each output"
        )
    if not is_named and not is_directory_output(options.output):
        raise JaxcamError("--save-warps needs a FILE.npz, unless -o is a directory")

    def get_path(video: Path) -> Path:
        return options.save_warps if is_named else video.with_name(video.name + _WARPS_SUFFIX)

    return [job._replace(targets=(*job.targets, get_path(job.targets[0]))) for job in jobs]
