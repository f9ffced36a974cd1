"""From a JSON schema to a small form that a backend can enforce whole: read, lower, then write."""
