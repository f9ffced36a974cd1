"""Each operation of a step, as a torch reference and as tuned versions behind the same interface."""
