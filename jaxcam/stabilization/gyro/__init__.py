"""The sensor stage: calibrates a gyro log against the video, and stabilizes by its rotations."""
