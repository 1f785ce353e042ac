"""Image alignment by the homography of the dominant plane.

Every image size in this package is a `shape_hw`, that is (height, width). Points are (x, y).
"""
