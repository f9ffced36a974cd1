"""Tool calls: each model family's format, a parser that streams them, and the grammar that enforces them."""
