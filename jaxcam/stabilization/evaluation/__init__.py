"""Scores the output of any stabilizer against its source."""
