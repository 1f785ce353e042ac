"""Coordinate frames and motion models that the systems share."""
