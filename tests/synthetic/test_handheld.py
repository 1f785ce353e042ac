import cv2
import numpy as np

from jaxcam.synthetic.handheld import HandheldScene
from tests.media import to_grey

NO_SHAKE = {"width": 320, "height": 180, "shake_rad": 0, "subject_radius": 0}


def measure_shift(a, b, rows):
    return cv2.phaseCorrelate(*(x[rows, 110:210].astype(np.float32) for x in (a, b)))[0]


def test_pan_shifts_image_by_focal_length_times_angle():
    scene = HandheldScene(pan_rad_s=0.2, **NO_SHAKE)
    a, b = to_grey(scene.render(np.array([0, 0.1])))
    np.testing.assert_allclose(
        measure_shift(a, b, np.s_[50:130]), [-0.02 * scene.focal_px, 0], atol=0.3
    )


def test_rolling_shutter_samples_each_row_at_its_readout_time():
    rolling = HandheldScene(pan_rad_s=1, readout_s=0.03, **NO_SHAKE).render(np.zeros(1))[0]
    global_shutter = HandheldScene(pan_rad_s=1, readout_s=0, **NO_SHAKE).render(
        np.array([-0.015, 0.015])
    )
    np.testing.assert_allclose(rolling[0], global_shutter[0, 0].astype(int), atol=1)
    np.testing.assert_allclose(rolling[-1], global_shutter[1, -1].astype(int), atol=1)
    assert np.abs(rolling[-1] - global_shutter[0, -1].astype(int)).mean() > 5
