"""`distcomm bench`: distcomm beside the fastest plain alternatives, with every result checked."""

from distcomm.bench.command import add_arguments, main

__all__ = ["add_arguments", "main"]
