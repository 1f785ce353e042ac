"""Every reader gives a valid result or a one-line error for a randomly corrupted file."""

import io
import json
import os
import re

import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.focus.logs import open_log
from jaxcam.homography.labels import read_matches, read_matrix
from jaxcam.io.gyro.profiles import read_lens_profile
from jaxcam.io.gyro.reading import read_gyro
from jaxcam.io.images import read_channels
from jaxcam.jobs.list_files import read_list_file
from jaxcam.registry import WEIGHTS_DIRECTORY, load
from jaxcam.training.config import list_recipes, read_config
from tests.io.test_gyro_logs import LAYOUTS, RATES, encode_gopro_payload
from tests.io.test_lens_logs import EQUIVALENT_LOGS
from tests.io.test_lens_profiles import COEFFICIENTS, MATRIX

ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", "300"))
SPECIAL_TOKENS = (
    b"0 -1 1e999 1e308 1e-320 nan inf null true [] {} , ; \" ' # = \\ \r \0 \xff".split(b" ")
)


def mutate_bytes(data, rng):
    for _ in range(rng.integers(1, 4)):
        start, stop = sorted(rng.integers(len(data) + 1, size=2))
        token = SPECIAL_TOKENS[rng.integers(len(SPECIAL_TOKENS))]
        numbers = [match.span() for match in re.finditer(rb"[\d.]+", data)] or [(0, 0)]
        left, right = numbers[rng.integers(len(numbers))]
        mutations = [
            data[:stop],
            data[:start] + data[stop:],
            data[:stop] + data[start:],
            data[:start] + rng.bytes(1) + data[start + 1 :],
            data[:start] + token + data[start:],
            data[:left] + token + data[right:],
            data[:left] + b"9" * 40 + data[right:],
        ]
        data = mutations[rng.integers(len(mutations))]
    return data


def check_gyro_log(path):
    log = read_gyro(path)
    assert log.rates.shape == (len(log.times_s), 3)
    assert np.isfinite(log.rates).all()
    assert (np.diff(log.times_s) > 0).all()


def check_lens_log(path):
    log = open_log(path)
    assert np.isfinite(log.positions).any()
    assert (np.diff(log.frame_indices) > 0).all()


def check_lens_profile(path):
    lens = read_lens_profile(path).lens(1920, 1080)
    assert all(np.isfinite(value).all() for value in vars(lens).values())


def check_list_file(path):
    assert all(len(line) == 2 for line in read_list_file(path, path_counts=(2,)))


def check_config(path):
    assert read_config(path).batch > 0


def check_matrix(path):
    assert np.isfinite(read_matrix(path)).all()


def check_matches(path):
    assert read_matches(path).shape[1:] == (2, 2)


def check_image(path):
    assert read_channels(path).ndim == 3


def check_weights(path):
    assert load(path).system == "focus"


def encode_label():
    np.save(file := io.BytesIO(), {"matche_pts": [[(1.0, 2.0), (3.0, 4.0)]] * 6})
    return file.getvalue()


def encode_image(suffix):
    return cv2.imencode(suffix, np.arange(192, dtype=np.uint8).reshape(8, 8, 3))[1].tobytes()


PROFILE = {
    "calib_dimension": {"w": 3840, "h": 2160},
    "fisheye_params": {"camera_matrix": MATRIX, "distortion_coeffs": COEFFICIENTS},
    "frame_readout_time": 12.5,
}
READERS = {
    "gyro.csv": (check_gyro_log, list(LAYOUTS.values())),
    "gyro.gpmf": (check_gyro_log, [encode_gopro_payload(RATES) * 2]),
    "lens.csv": (check_lens_log, list(EQUIVALENT_LOGS.values())),
    "camera.json": (check_lens_profile, [json.dumps(PROFILE)]),
    "list.txt": (check_list_file, ['a 1.png\tb.png\r\n"c\\d.png"\té.png\n']),
    "recipe.toml": (check_config, [path.read_text() for path in list_recipes().values()]),
    "H1to2p": (check_matrix, ["1 0.1 3\n0.2 1 4\n1e-5 0 1\n"]),
    "label.npy": (check_matches, [encode_label()]),
    "image.png": (
        check_image,
        [encode_image(suffix) for suffix in (".png", ".jpg", ".tif", ".bmp")],
    ),
    "focus.safetensors": (check_weights, [(WEIGHTS_DIRECTORY / "focus.safetensors").read_bytes()]),
}


@pytest.mark.parametrize("name", READERS)
def test_corrupted_file_gives_valid_result_or_one_line_error(tmp_path, name):
    (check, samples), path, rng = READERS[name], tmp_path / name, np.random.default_rng(0)
    samples = [sample.encode() if isinstance(sample, str) else sample for sample in samples]
    path.write_bytes(samples[0])
    check(path)
    messages = []
    for round_index in range(ROUND_COUNT):
        path.write_bytes(mutate_bytes(samples[round_index % len(samples)], rng))
        try:
            check(path)
        except JaxcamError as error:
            messages.append(str(error))
    assert messages
    assert [message for message in messages if "\n" in message or len(message) > 1000] == []
