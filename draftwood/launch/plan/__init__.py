"""`draftwood plan`."""
