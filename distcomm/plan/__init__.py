"""Shapes and strides in, tables of runs out. Nothing here touches data."""
