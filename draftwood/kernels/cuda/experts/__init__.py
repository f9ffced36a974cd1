"""A mixture of experts: its router, and its products for few tokens and for many."""
