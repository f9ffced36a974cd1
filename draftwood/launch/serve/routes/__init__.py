"""The handlers of the routes, in groups."""
