"""Trains a drafter on recordings of its target."""
