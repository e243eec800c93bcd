"""Run tables of runs: on the CPU through the compiled core, on a GPU through CuPy."""
