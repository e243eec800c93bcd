"""Runs tables and schedules on GPU memory."""
