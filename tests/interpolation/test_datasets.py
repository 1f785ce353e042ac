import numpy as np
import pytest

from jaxcam.data.video_segments import Segment
from jaxcam.interpolation.datasets import VideoDataset
from jaxcam.io.video.reader import open_clip
from jaxcam.io.video.writer import write_rgb_video
from jaxcam.synthetic.textures import generate_dead_leaves


def test_long_video_is_sampled_as_often_as_a_short_one(tmp_path):
    """The videos differ only in their red channel, so they have the same motion scores."""
    texture, segments = generate_dead_leaves(np.random.default_rng(0), 64, 128)[..., :3], []
    frames = np.stack([texture[:, shift : shift + 96] for shift in range(8)])
    for index, (red, segment_count) in enumerate([(200, 4), (50, 1), (50, 1)]):
        frames[..., 0] = red
        write_rgb_video(tmp_path / f"{index}.mp4", frames, fps=30)
        segments += [Segment(open_clip(tmp_path / f"{index}.mp4"), -0.01, 8)] * segment_count
    indices = np.arange(600)
    sample_crops = VideoDataset(segments, 32, 0, pool_gb=4, reuse=1).get_accessor(indices)
    crops = np.array([sample_crops(n, np.random.default_rng(n), False).crops[1:4] for n in indices])
    is_from_long_video = crops[..., 0].mean(axis=(1, 2, 3)) > 125
    assert is_from_long_video.mean() == pytest.approx(1 / 3, abs=0.08)
