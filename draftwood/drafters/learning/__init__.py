"""A drafter that trains on its own traffic while the engine is idle."""
