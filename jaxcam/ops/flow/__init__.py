"""Optical flow: `dense` for every pixel, and `cells` for square tiles, with uncertainty.

Every pyramid level has its own shapes, and XLA takes about 25 ms to compile each distinct CPU
kernel. So related planes are stacked into one array, which one kernel computes.
"""
