"""What a server records of each request: a log line, counts and spans."""
