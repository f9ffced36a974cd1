"""The sources of token trees. Adding one leaves the scheduler and the step runner untouched."""
