"""Inputs of any size, made from seeded scenes, so that no benchmark needs a download."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from benchmarks.processes import run_ffmpeg
from jaxcam.io.image_writer import write_image
from jaxcam.io.video.writer import write_rgb_video
from jaxcam.synthetic.gyro_scene import GyroScene
from jaxcam.synthetic.handheld import HandheldScene
from jaxcam.synthetic.planes import plane_pair

SizeWH = tuple[int, int]


FPS = 30
_SCENE_FRAMES = 150
_GYRO_HZ = 400
_DISTINCT_PAIR_COUNT = 20


class InputFactory:
    def __init__(self, directory: Path, seed: int) -> None:
        self.directory, self._seed = directory, seed
        self._scene = cache(self._render_scene)

    def write_clip(self, size: SizeWH, frames: int, name: str = "clip.mp4") -> Path:
        """A hand-held scene with grain, played forwards and backwards for `frames` frames."""
        filters = f"scale={size[0]}:{size[1]},noise=alls=4:allf=t"
        encoding = "-frames:v", str(frames), "-preset", "veryfast", "-crf", "20"
        loops = frames // (2 * _SCENE_FRAMES)
        run_ffmpeg(self._scene(), ["-vf", filters, *encoding, name], self.directory, loops=loops)
        return self.directory / name

    def write_clip_and_gyro(self, size: SizeWH, frames: int, log_s: float) -> tuple[Path, Path]:
        """The clip lies two thirds of the way through the log."""
        times_s = np.arange(0, log_s, 1 / _GYRO_HZ)
        noise = np.random.default_rng(self._seed).normal(size=(len(times_s), 3))
        rates = gaussian_filter1d(noise, 10, axis=0) - gaussian_filter1d(noise, 80, axis=0)
        start_s = (log_s - frames / FPS) * 2 / 3
        is_near_clip = abs(times_s - start_s - frames / FPS / 2) < frames / FPS / 2 + 0.5
        scene = GyroScene(times_s[is_near_clip] - start_s, rates[is_near_clip], self._seed, *size)
        clip, log = self.directory / "turning.mp4", self.directory / "gyro.csv"
        write_rgb_video(clip, scene.render(np.arange(frames) / FPS), fps=FPS, force=True)
        table = np.column_stack([times_s, -rates[:, [1, 0, 2]]])
        np.savetxt(log, table, "%.5f", ",", header="time_s,gx,gy,gz", comments="")
        return clip, log

    def write_frame_pair(self, size: SizeWH) -> tuple[Path, Path]:
        a, b = HandheldScene(self._seed).render(np.array([0, 1 / FPS]))
        return self._write_image("a.png", a, size), self._write_image("b.png", b, size)

    def write_pair_list(self, size: SizeWH, count: int) -> Path:
        """Views of planes, some with moving foreground. A long list repeats its pairs."""
        lines = []
        for index in range(min(count, _DISTINCT_PAIR_COUNT)):
            rng = np.random.default_rng([self._seed, index])
            kind = ("regular", "small foreground", "large foreground")[index % 3]
            a, b, *_ = plane_pair(rng, 360, 640, kind)
            views = (
                self._write_image(f"{index}a.jpg", a, size),
                self._write_image(f"{index}b.jpg", b, size),
            )
            lines.append("\t".join(view.name for view in views))
        list_path = self.directory / "pairs.txt"
        list_path.write_text("".join(f"{lines[i % len(lines)]}\n" for i in range(count)))
        return list_path

    def write_lens_log(self, frames: int) -> Path:
        rng, indices = np.random.default_rng(self._seed), np.arange(frames)
        subject = rng.uniform(0.5, 6, frames // 90 + 1)[indices // 90]
        requested = subject + 0.2 * np.sin(indices / 2) + rng.normal(0, 0.05, frames)
        table, log = np.column_stack([indices / FPS, requested]), self.directory / "lens.csv"
        np.savetxt(log, table, "%.4f", ",", header="time_s,lens_position", comments="")
        return log

    def _write_image(self, name: str, image: np.ndarray, size: SizeWH) -> Path:
        method = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_CUBIC
        resized = np.atleast_3d(cv2.resize(image, size, interpolation=method))
        write_image(self.directory / name, resized, force=True)
        return self.directory / name

    def _render_scene(self) -> Path:
        frames = HandheldScene(self._seed).render(np.arange(_SCENE_FRAMES) / FPS)
        scene = self.directory / "scene.mp4"
        write_rgb_video(scene, np.concatenate([frames, frames[::-1]]), fps=FPS, force=True)
        return scene
