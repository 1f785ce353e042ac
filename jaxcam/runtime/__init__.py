"""Batching, prefetching, devices and compilation. It depends on no system and no codec."""
