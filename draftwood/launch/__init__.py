"""The ways in: the Python API, the command line, the batch job and the benchmark."""
