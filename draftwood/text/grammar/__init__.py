"""Constraints as grammars: reading them, compiling them, and following them through token trees."""
