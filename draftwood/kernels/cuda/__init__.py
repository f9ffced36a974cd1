"""The GPU back end: Triton kernels, and those of vLLM where they are installed, right and faster."""
