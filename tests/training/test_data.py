from functools import partial

import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.data.example_pool import ExamplePool
from jaxcam.data.shuffling import shuffle_indices
from jaxcam.data.video_segments import split_videos
from tests.media import make_numbered_frames, make_video


def test_segments_cover_video_and_last_is_held_out(tmp_path):
    frames = make_numbered_frames(50)
    make_video(tmp_path / "a.mp4", frames, options={"g": "7", "crf": "5"})
    training, validation = split_videos(str(tmp_path), "", segment_frames=12, min_frames=2)
    assert (len(training), len(validation)) == (4, 1)
    decoded = np.concatenate([segment.decode_rgb() for segment in training + validation])
    np.testing.assert_allclose(decoded.mean(axis=(1, 2, 3)), frames[:, 0, 0, 0], atol=1.5)


def test_image_sequences_are_clips_unless_they_are_beside_a_video(tmp_path):
    frames = make_numbered_frames(8)
    for name in ("a", "b/nested", "c"):
        (tmp_path / name).mkdir(parents=True)
        for index, frame in enumerate(frames):
            cv2.imwrite(str(tmp_path / name / f"{index + 7}.png"), frame)
    make_video(tmp_path / "c/video.mp4", frames, options={"crf": "5"})
    training, validation = split_videos(str(tmp_path), "", segment_frames=4, min_frames=4)
    assert (len(training), len(validation)) == (4, 2)
    decoded = np.concatenate([segment.decode_rgb() for segment in training + validation])
    expected = np.tile(frames[:, 0, 0, 0], 3)
    np.testing.assert_allclose(decoded.mean(axis=(1, 2, 3)), expected, atol=1.5)


def test_directory_without_enough_frames_is_rejected(tmp_path):
    with pytest.raises(JaxcamError, match="contains no videos"):
        split_videos(str(tmp_path), "", segment_frames=12, min_frames=12)
    make_video(tmp_path / "a.mp4", make_numbered_frames(15))
    with pytest.raises(JaxcamError, match="too few frames"):
        split_videos(str(tmp_path), "", segment_frames=12, min_frames=12)


def test_pool_draws_all_items_with_few_loads_and_resumes_exactly():
    def draw_items(start_index):
        loads = []
        loaders = [partial(lambda i: loads.append(i) or i, index) for index in range(40)]
        pool, drawn = ExamplePool(loaders, size=5, reuse=20, seed=0), []
        for indices in np.arange(start_index, 1000).reshape(-1, 10):
            draw = pool.get_accessor(indices)
            drawn += [draw(index, np.random.default_rng(index)) for index in indices]
        return drawn, loads

    drawn, loads = draw_items(0)
    assert set(drawn) == set(range(40))
    assert len(loads) <= 1000 / 20 + 10
    assert draw_items(600)[0] == drawn[600:]


def test_each_epoch_is_new_permutation():
    epochs = shuffle_indices(np.arange(21), 7, seed=3).reshape(3, 7)
    assert (np.sort(epochs) == np.arange(7)).all()
    assert len({*map(tuple, epochs)}) == 3
    np.testing.assert_array_equal(shuffle_indices(np.arange(5, 9), 7, seed=3), epochs.ravel()[5:9])
