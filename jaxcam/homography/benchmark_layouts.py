"""Finds the image pairs and their labels in the directories of the public benchmarks."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.inputs import read_text

CA_SHAPE_HW = 360, 640
"""The labels refer to this size, whatever the size of the extracted frames."""

_CA_VIDEOS = {
    "RE": (11, 16, 30, 107, 147, 155, 158, 239),
    "LT": (38, 44, 46, 47, 177, 181, 188, 238),
    "LL": (85, 91, 92, 100, 216, 226),
    "SF": (26, 34, 115, 244, 251),
    "LF": (31, 35, 104, 129, 141, 200),
}
# Every number has a prefix of five zeros, so the names differ in length.
_CA_CATEGORY_BY_VIDEO = {
    f"00000{video}": name for name, videos in _CA_VIDEOS.items() for video in videos
}
CA_CATEGORIES = (*_CA_VIDEOS, "other")

_HPATCHES_GROUPS = {"i_": "illumination", "v_": "viewpoint"}
# The format of a scene's image names, and the pattern of its matrices from the first image.
_SEQUENCE_LAYOUTS = {"HPatches": ("{}", r"H_1_(\d+)"), "Oxford": ("img{}", r"H1to(\d+)p")}
_IMAGE_SUFFIXES = ".ppm", ".pgm", ".png", ".jpg"

Split = Literal["train", "test"]


class LabelledPair(NamedTuple):
    group: str
    a: Path
    b: Path
    label: Path
    """Matched points for CA-Unsupervised, and a matrix for the other benchmarks."""


def find_benchmark(directory: Path) -> tuple[str, list[LabelledPair]] | None:
    """Returns the name of the layout of `directory` and its test pairs, or None if unknown."""
    if is_ca_dataset(directory):
        return "CA-Unsupervised", _list_ca_test_pairs(directory)
    root = _find_child(directory, ["hpatches-sequences-release"]) or directory
    scenes = [root, *sorted(path for path in root.glob("[!.]*") if path.is_dir())]
    for layout, patterns in _SEQUENCE_LAYOUTS.items():
        if pairs := [pair for scene in scenes for pair in _list_scene_pairs(scene, *patterns)]:
            return layout, pairs
    return None


def is_ca_dataset(directory: Path) -> bool:
    """Whether it is CA-Unsupervised in the layout of DeepHomography, BasesHomo or HomoGAN."""
    return bool(_find_ca_list(directory, "train") or _find_ca_list(directory, "test"))


def list_ca_training_pairs(directory: Path) -> list[tuple[Path, Path]]:
    """Checks only that the first image exists, because there may be 800,000 pairs."""
    return _list_ca_pairs(directory, "train")[1]


def _list_ca_test_pairs(directory: Path) -> list[LabelledPair]:
    root, pairs = _list_ca_pairs(directory, "test")
    # The older labels in Coordinate/ give errors twice as large, so they are not used.
    labels = _find_child(root, ["coordinate-v2", "pt"])
    if labels is None:
        raise JaxcamError(f"{root} has no Coordinate-v2 directory of labels")
    # Extracting the archive may add a level.
    labels = _find_child(labels, ["coordinate-v2"]) or labels
    return [
        LabelledPair(
            _CA_CATEGORY_BY_VIDEO.get(a.parent.name, "other"),
            a,
            b,
            labels / f"{a.name}_{b.name}.npy",
        )
        for a, b in pairs
    ]


def _find_ca_list(directory: Path, split: Split) -> Path | None:
    for root in filter(None, (directory, _find_child(directory, ["data", "dataset"]))):
        # Any directory may have a train.txt, but HomoGAN's has img/ beside it.
        homogan_names = [f"{split}.txt"] if _find_child(root, ["img"]) else []
        if list_path := _find_child(root, [f"{split}_list.txt", *homogan_names]):
            return list_path
    return None


def _list_ca_pairs(directory: Path, split: Split) -> tuple[Path, list[tuple[Path, Path]]]:
    """Returns the dataset's root directory and the pairs of `split`."""
    list_path = _find_ca_list(directory, split)
    if list_path is None:
        raise JaxcamError(f"{directory} has no {split.title()}_List.txt")
    entries, root = _read_pair_list(list_path), list_path.parent
    first_name = entries[0][0]
    for frames in (_find_child(root, [split]), _find_child(root, ["img"]), root):
        # Unlike `Path.is_file`, this returns False for a name that is too long.
        if frames and os.path.isfile(frames / first_name):  # noqa: PTH113
            paths = {name: frames / name for name in {name for pair in entries for name in pair}}
            return root, [(paths[a], paths[b]) for a, b in entries]
    raise JaxcamError(
        f"{root} has no {first_name!r:.100} under {split.title()}/ or img/; "
        "extract the videos' frames first"
    )


def _read_pair_list(path: Path) -> list[tuple[str, str]]:
    entries = []
    text = read_text(path, limits.LIST).replace("\\", "/")
    for line_number, line in enumerate(text.splitlines(), 1):
        # DeepHomography marks some of its test pairs by appending LM to both names.
        match [name.removesuffix("LM") for name in line.split()]:
            case [a, b] if "\0" not in line:
                entries.append((a, b))
            case []:
                pass
            case _:
                raise JaxcamError(
                    f"{path}, line {line_number}: expected two image names, got {line[:100]!r}"
                )
    if not entries:
        raise JaxcamError(f"{path} lists no pairs")
    return entries


def _list_scene_pairs(scene: Path, image_format: str, matrix_pattern: str) -> list[LabelledPair]:
    labels = {
        int(match[1]): path
        for path in sorted(scene.glob("H*"))
        if (match := re.fullmatch(rf"{matrix_pattern}(\.xml|\.txt)?", path.name))
    }

    def find_image(number: int) -> Path:
        stem = image_format.format(number)
        path = _find_child(scene, [stem + suffix for suffix in _IMAGE_SUFFIXES])
        if path is None:
            raise JaxcamError(f"{scene} has no {stem}.ppm, .pgm, .png or .jpg")
        return path

    name = scene.resolve().name
    group = _HPATCHES_GROUPS.get(name[:2], name)
    return [LabelledPair(group, find_image(1), find_image(n), labels[n]) for n in sorted(labels)]


def _find_child(directory: Path, names: Sequence[str]) -> Path | None:
    """Returns the first of the lower-case `names` that `directory` contains in any letter case."""
    children = {path.name.lower(): path for path in sorted(directory.glob("*"))}
    return next((children[name] for name in names if name in children), None)
