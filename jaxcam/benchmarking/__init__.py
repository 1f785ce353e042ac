"""What `jaxcam profile` runs: the named workloads of every system, measured by `profiling`."""
