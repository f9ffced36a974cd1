"""The builds of the C kernels that tests can run here."""

from draftwood.kernels.cpu import library

EVERY = [*library.supported_targets(), *(["avx2x2"] if library.supported_targets() else [])]
# Outside the matrix products, builds differ only in their vectors.
TUNED = [name for name in EVERY if name == EVERY[0] or name in ("avx2", "avx2x2")]
