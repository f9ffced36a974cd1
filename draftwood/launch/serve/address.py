"""The address at which a server listens, and its certificate."""

import os
import socket
import ssl
from collections.abc import Mapping
from typing import Any

from draftwood.core.config import EngineConfig
from draftwood.core.errors import ConfigError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port."
        ) from None


def tls_options(http: Mapping[str, Any]) -> dict[str, Any]:
    """Those of Serve's `http_options` that uvicorn takes too, once they are known to work."""
    files = [http.get("ssl_certfile"), http.get("ssl_keyfile")]
    if files == [None, None]:
        return {}
    if not all(files):
        raise ConfigError("HTTPS needs both --ssl-certfile and --ssl-keyfile. They may name the same file.")
    certificate, key = (os.path.abspath(os.path.expanduser(str(file))) for file in files)
    password = None if (given := http.get("ssl_keyfile_password")) is None else str(given)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password or "")
    except OSError as error:
        raise ConfigError(
            f"Cannot use the certificate {certificate} with the key {key} ({error.strerror}). Both must be in PEM and "
            "belong together, and an encrypted key needs ssl_keyfile_password under http_options in a Serve --config."
        ) from None
    return {"ssl_certfile": certificate, "ssl_keyfile": key, "ssl_keyfile_password": password}


def announcement(config: EngineConfig, host: str, port: int, prefix: str = "/", *, has_tls: bool) -> str:
    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    scheme = "https" if has_tls else "http"
    return f"Serving {config.served_model_name or config.model} at {scheme}://{authority}{prefix.rstrip('/')}/v1"
