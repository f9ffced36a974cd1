"""The head controller, which makes every decision, and the executors that place its workers."""
