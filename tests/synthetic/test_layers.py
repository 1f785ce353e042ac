import cv2
import numpy as np
import pytest

from jaxcam.synthetic.layers import render_flow_pair

PHOTO = cv2.resize(np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8), (35, 45))


@pytest.mark.parametrize("photos", [(), (PHOTO,)])
def test_flow_warps_second_frame_onto_first(photos):
    a, b, flow = render_flow_pair(2, 90, 120, max_motion_px=8, photos=photos)
    pixels = np.dstack(np.meshgrid(np.arange(120), np.arange(90))).astype(np.float32)
    warped = cv2.remap(b, pixels + flow, None, cv2.INTER_CUBIC)
    assert np.median(cv2.absdiff(a, warped)) <= 2 < np.median(cv2.absdiff(a, b))
