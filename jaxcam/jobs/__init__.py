"""Many conversions as one run: discovery, conflicts, sharding, manifests and summaries."""
