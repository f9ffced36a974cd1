"""Tuned kernels for x86-64 Linux: plain C, compiled on first use and called through ctypes."""
