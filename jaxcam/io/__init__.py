"""File readers and writers. This package depends on no model."""
