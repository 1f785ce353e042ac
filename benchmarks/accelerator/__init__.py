"""Kernels, training steps and whole systems on one accelerator."""
