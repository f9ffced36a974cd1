"""The loops of a verifier rank and of the drafter, and the links between them."""
