"""Gyro logs and lens profiles."""
