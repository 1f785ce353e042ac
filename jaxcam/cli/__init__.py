"""The `jaxcam` command: argument parsing and printing only."""
