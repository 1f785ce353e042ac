"""Pure array kernels, usable under jit, vmap, grad and sharding.

Points are (x, y) with pixel centres at whole numbers, as in OpenCV.
"""

from jaxcam.ops.census import census_match, census_transform
from jaxcam.ops.convolution import conv3d
from jaxcam.ops.deformable import deform_conv
from jaxcam.ops.flow.dense import optical_flow
from jaxcam.ops.recurrent import lstm
from jaxcam.ops.sampling import remap
from jaxcam.ops.warps import mesh_nodes, warp_by_flow, warp_by_homography, warp_by_mesh

__all__ = [
    "census_match",
    "census_transform",
    "conv3d",
    "deform_conv",
    "lstm",
    "mesh_nodes",
    "optical_flow",
    "remap",
    "warp_by_flow",
    "warp_by_homography",
    "warp_by_mesh",
]
