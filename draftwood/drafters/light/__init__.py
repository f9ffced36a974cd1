"""Cuts a draft model down as it loads. That can cost some accepted drafts, and never changes an answer."""
