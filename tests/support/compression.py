"""Light drafters at the size of the tiny models, whose vocabularies the defaults would leave whole."""

from dataclasses import replace

from draftwood.drafters.light.compression import Compression


def small(*, quantizes):
    """A head of 64 of the 258 tokens."""
    return Compression(quantizes=quantizes, common_tokens=39, added_tokens=(257,), text_tokens=24)


def with_small_head(*, quantizes):
    """An `edit` for `start`."""
    return lambda resolved: replace(resolved, drafter=replace(resolved.drafter, compression=small(quantizes=quantizes)))
