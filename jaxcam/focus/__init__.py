"""Smooths autofocus lens motion. Positions are dioptres at 30 fps unless stated otherwise."""
