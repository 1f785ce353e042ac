"""Video segments, splits and caches that datasets share."""
