"""Detection of bars that are painted at known positions."""

import cv2
import numpy as np
import pytest

from jaxcam.stabilization.letterbox import ActiveArea, find_active_area


def create_lumas(area, frame_count=4):
    rng = np.random.default_rng(0)
    lumas = rng.integers(14, 19, (frame_count, 180, 320), np.uint8)
    top, left, height, width = area
    lumas[:, top : top + height, left : left + width] = rng.integers(30, 255, (height, width))
    return lumas


@pytest.mark.parametrize(
    "area", [(22, 0, 136, 320), (0, 110, 180, 100), (10, 40, 160, 240), (8, 0, 130, 320)]
)
def test_bars_are_found_after_a_fade_from_black(area):
    lumas = create_lumas(area)
    lumas[:2] = 16
    assert find_active_area(lumas, 255) == area


def test_odd_edges_are_rounded_into_the_active_area():
    assert find_active_area(create_lumas((21, 0, 138, 320)), 255) == (22, 0, 136, 320)


def test_subtitle_in_a_bar_is_not_active():
    lumas = create_lumas((30, 0, 120, 320))
    for luma in lumas:
        cv2.putText(luma, "A subtitle in the bar", (30, 170), cv2.FONT_HERSHEY_SIMPLEX, 0.7, 235, 2)
    assert find_active_area(lumas, 255) == ActiveArea(30, 0, 120, 320)


def test_bars_that_end_during_the_clip_are_active():
    lumas = create_lumas((22, 0, 136, 320))
    lumas[-1] = 128
    assert find_active_area(lumas, 255) is None


def test_dark_sky_vignette_and_black_frames_are_not_bars():
    circle = cv2.circle(np.zeros((180, 320), np.uint8), (160, 90), 85, 200, -1)
    for lumas in (create_lumas((60, 0, 120, 320)), [circle], np.zeros((2, 180, 320), np.uint8)):
        assert find_active_area(lumas, 255) is None


def test_only_one_frame_is_read_without_bars():
    lumas = iter(create_lumas((0, 0, 180, 320)))
    assert find_active_area(lumas, 255) is None
    assert len(list(lumas)) == 3
