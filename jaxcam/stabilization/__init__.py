"""Video stabilization: analyze the motion, plan a smooth path, and resample each frame once."""
