"""Encodes messages as MessagePack. Decoding checks every field's type, and can build nothing but a `Message`."""

from typing import Any, Union

import msgspec

from draftwood.core.messages import answers, client, compiler, learning, lifecycle, step  # noqa: F401  (Subclasses.)
from draftwood.core.messages.base import Message


def _plain(value: Any) -> Any:
    """From a subclass of `str`, or a NumPy scalar."""
    return str.__str__(value) if isinstance(value, str) else value.item()


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_plain)
_DECODER: Any = msgspec.msgpack.Decoder(Union[*Message.__subclasses__()])


def encode(message: Message) -> bytes:
    try:
        return _ENCODER.encode(message)
    # An error can quote a lone surrogate, which JSON allows and UTF-8 does not.
    except UnicodeEncodeError:
        return _ENCODER.encode(_escaped(msgspec.to_builtins(message, builtin_types=[bytes], enc_hook=_plain)))


def decode(data: bytes) -> Any:
    """Raises `ValueError` for what `encode` cannot have written."""
    try:
        return _DECODER.decode(data)
    except (RecursionError, msgspec.DecodeError) as error:
        raise ValueError(f"a malformed message ({error!r})") from None


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_escaped, value)]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
