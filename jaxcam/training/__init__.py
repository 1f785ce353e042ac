"""The training loop for all systems. `task.Task` defines what a system provides."""
