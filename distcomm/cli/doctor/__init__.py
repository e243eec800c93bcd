"""`distcomm doctor`: examine the installation and a running job, and give a remedy for whatever is wrong."""

from distcomm.cli.doctor.command import add_arguments, main

__all__ = ["add_arguments", "main"]
