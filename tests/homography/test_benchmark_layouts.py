import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.homography.benchmark_layouts import (
    find_benchmark,
    is_ca_dataset,
    list_ca_training_pairs,
)
from jaxcam.homography.labels import read_matches, read_matrix
from tests.homography.fakes import PERSPECTIVE

PAIRS = [
    ("0000011/0000011_10001.jpg", "0000011/0000011_10004.jpg"),
    ("00000115/00000115_10001.jpg", "00000115/00000115_10007.jpg"),
]
PAIR_LIST = "".join(f"{a} {b}\n" for a, b in PAIRS)
POINTS = [[(np.float64(1.5), np.float32(2)), (3, np.int64(4))]] * 6


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


def save_label(path, value, module=b"numpy._core"):
    # Protocol 2 stores globals as text lines, and bytes through _codecs.encode.
    data = pickle.dumps(np.array(value), protocol=2).replace(b"numpy._core", module)
    with path.open("wb") as file:
        header = {"descr": "|O", "fortran_order": False, "shape": ()}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(data)
    return path


@pytest.mark.parametrize(
    ("lists", "frames", "labels"),
    [
        (("Data/Train_List.txt", "Data/Test_List.txt"), ("Data/Train", "Data/Test"), "Data/"),
        (("train_list.txt", "test_list.txt"), ("Train", "test"), "Coordinate-v2/"),
        (("train.txt", "test.txt"), ("img", "img"), None),
    ],
)
def test_all_three_ca_layouts_are_found(tmp_path, lists, frames, labels):
    labels = "pt" if labels is None else f"{labels}Coordinate-v2"
    write_files(tmp_path, dict.fromkeys(lists, PAIR_LIST) | {f"{labels}/x.npy": ""})
    write_files(tmp_path, {f"{directory}/{PAIRS[0][0]}": "" for directory in frames})
    train, test = (tmp_path / directory for directory in frames)
    assert is_ca_dataset(tmp_path)
    assert list_ca_training_pairs(tmp_path) == [(train / a, train / b) for a, b in PAIRS]
    layout, pairs = find_benchmark(tmp_path)
    assert (layout, [pair.group for pair in pairs]) == ("CA-Unsupervised", ["RE", "SF"])
    label = tmp_path / labels / "0000011_10001.jpg_0000011_10004.jpg.npy"
    assert pairs[0][1:] == (test / PAIRS[0][0], test / PAIRS[0][1], label)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PAIR_LIST,
        PAIR_LIST.replace("\n", " \r\n\r\n"),
        PAIR_LIST.replace(".jpg", ".jpgLM"),
        PAIR_LIST.replace("/", "\\"),
        PAIR_LIST.replace(" ", "\t").rstrip(),
    ],
)
def test_list_accepts_bom_crlf_backslashes_and_tabs(tmp_path, text):
    write_files(tmp_path, {"Train_List.txt": text, f"Train/{PAIRS[0][0]}": ""})
    train = tmp_path / "Train"
    assert list_ca_training_pairs(tmp_path) == [(train / a, train / b) for a, b in PAIRS]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"Test_List.txt": "\n"}, "lists no pairs"),
        ({"Test_List.txt": PAIR_LIST + "one.jpg\n"}, "line 3: expected two"),
        ({"Test_List.txt": PAIR_LIST}, "extract the videos"),
        ({"Train_List.txt": PAIR_LIST}, "no Test_List.txt"),
        (
            {"Test_List.txt": PAIR_LIST, f"Test/{PAIRS[0][0]}": "", "Coordinate/x": ""},
            "Coordinate-v2",
        ),
        ({"boat/H1to2p": "", "boat/img1.pgm": ""}, "has no img2"),
    ],
)
def test_incomplete_directories_raise(tmp_path, files, message):
    write_files(tmp_path, files)
    with pytest.raises(JaxcamError, match=message):
        find_benchmark(tmp_path)


def test_other_directories_are_not_benchmarks(tmp_path):
    write_files(tmp_path, {"train.txt": "a.mp4", "a.mp4": ""})
    assert find_benchmark(tmp_path) is None
    assert not is_ca_dataset(tmp_path / "a.mp4")
    assert not is_ca_dataset(tmp_path / "missing")


@pytest.mark.parametrize(
    ("scene", "names", "layout", "group"),
    [
        ("hpatches-sequences-release/v_bird", "1.ppm 2.ppm H_1_2", "HPatches", "viewpoint"),
        ("i_dome", "1.ppm 2.ppm H_1_2", "HPatches", "illumination"),
        ("boat", "img1.pgm img2.pgm H1to2p", "Oxford", "boat"),
        ("graf", "img1.png img2.png H1to2p.xml", "Oxford", "graf"),
    ],
)
def test_scene_is_found_from_its_directory_or_a_parent(tmp_path, scene, names, layout, group):
    write_files(tmp_path / scene, dict.fromkeys(names.split(), ""))
    expected = layout, [(group, *(tmp_path / scene / name for name in names.split()))]
    assert find_benchmark(tmp_path) == find_benchmark(tmp_path / scene) == expected


def test_matrix_is_read_from_text_and_opencv_xml(tmp_path):
    np.savetxt(tmp_path / "H1to2p", PERSPECTIVE, newline=" \r\n")
    storage = cv2.FileStorage(str(tmp_path / "H1to2p.xml"), cv2.FILE_STORAGE_WRITE)
    storage.write("H12", PERSPECTIVE)
    storage.release()
    for name in ("H1to2p", "H1to2p.xml"):
        np.testing.assert_allclose(read_matrix(tmp_path / name), PERSPECTIVE)


@pytest.mark.parametrize("name", ["H_1_2", "H1to2p.xml"])
@pytest.mark.parametrize("text", ["", "1 2 3", "0 " * 9, "nan " * 9])
def test_invalid_matrices_are_rejected(tmp_path, name, text):
    write_files(tmp_path, {name: text})
    with pytest.raises(JaxcamError, match="expected"):
        read_matrix(tmp_path / name)


@pytest.mark.parametrize("module", [b"numpy.core", b"numpy._core"])
def test_labels_from_numpy_1_and_2_are_read(tmp_path, module):
    path = save_label(tmp_path / "a.npy", {"path1": "a", "matche_pts": POINTS}, module)
    assert read_matches(path).tolist() == [[[1.5, 2], [3, 4]]] * 6


def test_label_with_another_global_is_rejected(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    path = save_label(tmp_path / "a.npy", {"matche_pts": POINTS, "more": FileCreator()})
    with pytest.raises(JaxcamError, match="is rejected: the global"):
        read_matches(path)
    assert not (tmp_path / "touched").exists()


def test_corrupt_labels_are_rejected(tmp_path):
    path = tmp_path / "a.npy"
    for value in ({}, {"matche_pts": []}, {"matche_pts": [[(1, 2)]]}):
        with pytest.raises(JaxcamError, match="matche_pts"):
            read_matches(save_label(path, value))
    content = save_label(path, {"matche_pts": POINTS}).read_bytes()
    for length in (0, 20, 200, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(JaxcamError):
            read_matches(path)
