"""Logs as tables: CSV in its common dialects, JSON, JSON lines, and key=value blocks.

A log can be truncated in mid-write, so an incomplete last record is omitted.
"""
