"""Limits, logs, settings and checks that every layer uses."""
