"""Frame interpolation and extrapolation."""
