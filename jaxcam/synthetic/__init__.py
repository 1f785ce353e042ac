"""Seeded scenes with ground truth, for training, tests and the demo."""
