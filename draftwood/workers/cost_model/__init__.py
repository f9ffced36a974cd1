"""What a step asks of a GPU, counted from the real layers without values, and an estimate of its time. Needs Triton."""
