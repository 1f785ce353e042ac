"""Finds cuts and repeated frames in a stream of luma thumbnails, on the host."""
