"""Time, cost and roofline of compiled functions. `jaxcam.profile` is the way in."""
