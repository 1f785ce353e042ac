"""Side-by-side runs against other tools. Start them from the checkout: `python -m benchmarks.X`."""
