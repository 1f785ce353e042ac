"""The roofline plot."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from jaxcam.profiling.result import Profile


def plot_roofline(profiles: Sequence[Profile]) -> Figure:
    """Draws one roofline per profile: bandwidth depends on size, and the matmul rate on dtype."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    plotted = [profile for profile in profiles if profile.flops]
    intensities = [profile.flops / profile.bytes for profile in plotted]
    intensity_range = np.geomspace(min([*intensities, 1]) / 4, max([*intensities, 100]) * 4, 200)
    for profile, intensity in zip(plotted, intensities, strict=True):
        peak = profile.flops / profile.floors_s["compute"]
        roofline = np.minimum(intensity_range * profile.copy_bytes_per_s, peak)
        (line,) = axes.plot(intensity_range, roofline / 1e9, linewidth=1, alpha=0.5)
        label = f"{profile.name}: {profile.roofline_share:.0%}"
        achieved_gflops = profile.flops / profile.time.median_s / 1e9
        axes.plot(intensity, achieved_gflops, "o", color=line.get_color(), label=label)
    for profile in profiles:
        if not profile.flops:
            axes.plot([], [], " ", label=f"{profile.name}: {profile.roofline_share:.0%} (no FLOPs)")
    axes.set(
        xscale="log",
        yscale="log",
        xlim=intensity_range[[0, -1]],
        xlabel="FLOPs per byte in and out",
    )
    axes.set(ylabel="GFLOP/s", title=f"Roofline on {profiles[0].device}")
    figure.legend(loc="outside right upper")
    return figure
