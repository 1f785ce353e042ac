"""Lists the frame triplets in the directory layouts of the public benchmarks."""

from pathlib import Path
from typing import Literal

from jaxcam.errors import JaxcamError
from jaxcam.io.inputs import decode_text

Triplet = tuple[Path, Path, Path]
"""Three images in order of time."""
Split = Literal["train", "test"]

_MIDDLEBURY = "frame10.png", "frame10i11.png", "frame11.png"
_UCF101 = "frame_00.png", "frame_01_gt.png", "frame_02.png"


def find_benchmark(directory: Path, split: Split = "test") -> tuple[str, list[Triplet]] | None:
    """Returns the name of the directory's layout and its triplets, or None if it is unknown.

    Only Vimeo-90K has a `split`.
    """
    if is_vimeo_directory(directory):
        return "Vimeo-90K", list_vimeo_triplets(directory, split)
    for name, files in {"Middlebury": _MIDDLEBURY, "UCF101": _UCF101}.items():
        for root in (directory, directory / "other-data", directory / "ucf101_interp_ours"):
            # `root` itself is matched by the middle frame: any image sequence has a frame10.png.
            if matches := [*root.glob(files[1])] or sorted(root.glob(f"*/{files[0]}")):
                return name, [_find_scene_triplet(path.parent, files) for path in matches]
    return None


def is_vimeo_directory(directory: Path) -> bool:
    return any((directory / f"tri_{split}list.txt").is_file() for split in ("train", "test"))


def list_vimeo_triplets(directory: Path, split: Split) -> list[Triplet]:
    """Returns the triplets of a Vimeo-90K list. It opens none of their up to 150,000 images."""
    list_path = directory / f"tri_{split}list.txt"
    if not list_path.is_file():
        raise JaxcamError(f"{directory} has no {list_path.name}")
    entries = decode_text(list_path.read_bytes()).split()
    if not entries:
        raise JaxcamError(f"{list_path} names no triplets")

    def find_root(name: str) -> Path:
        # The test-only archive has input/ and target/ instead of sequences/.
        for root in ("sequences", "target", "input"):
            if (directory / root / entries[0] / name).is_file():
                return directory / root
        raise JaxcamError(f"{directory} has no {entries[0]}/{name} under sequences/ or target/")

    first, middle, last = (find_root(f"im{number}.png") for number in (1, 2, 3))
    return [
        (first / entry / "im1.png", middle / entry / "im2.png", last / entry / "im3.png")
        for entry in entries
    ]


def _find_scene_triplet(directory: Path, files: tuple[str, str, str]) -> Triplet:
    first, middle, last = (directory / name for name in files)
    # Middlebury's own archives store the ground truth in a separate directory.
    ground_truth = (
        directory.absolute().parent.parent / "other-gt-interp" / directory.name / middle.name
    )
    triplet = first, ground_truth if ground_truth.is_file() else middle, last
    for path in triplet:
        if not path.is_file():
            raise JaxcamError(f"{directory} has no {path.name}")
    return triplet
