"""Sends each request to the replica that holds its prefix."""
