"""The demo: a rendered scene for each system, and an overview of the results."""
