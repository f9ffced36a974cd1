"""The routes that describe the server and its model, and those of its tokenizer."""

import time
from dataclasses import asdict
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from draftwood.core.version import __version__
from draftwood.launch.api.prometheus import expose
from draftwood.launch.protocol.tokens import read_detokenize, read_tokenize
from draftwood.launch.serve.routes.service import Routes, Service
from draftwood.launch.serve.transport import json_response

_SCRAPE_SECONDS = 5.0  # Prometheus gives up after ten, and Ray takes longer than that to notice a lost host.


class InformationRoutes:
    def __init__(self, service: Service) -> None:
        self._service, self._created = service, int(time.time())
        self.routes: Routes = [
            ("/v1/models", ["GET"], self._models),
            ("/v1/models/{name:path}", ["GET"], self._models),
            ("/version", ["GET"], self._version),
            ("/metrics", ["GET"], self._metrics),
            ("/stats", ["GET"], self._stats),
            ("/tokenize", ["POST"], self._tokenize),
            ("/detokenize", ["POST"], self._detokenize),
        ]
        for prefix in "/", "/get_":  # SGLang's clients use both.
            self.routes += [
                (f"{prefix}server_info", ["GET"], self._server_info),
                (f"{prefix}model_info", ["GET"], self._model_info),
            ]

    async def _models(self, request: Request) -> Response:
        model, page = self._service.model, dict[str, Any]()
        if request.path_params.get("name", model) != model:
            raise HTTPException(404, f"This server's one model is {model}.")
        card = {"id": model, "object": "model", "created": self._created, "owned_by": "draftwood"}
        card["max_model_len"] = await self._context_length()
        if "anthropic-version" in request.headers:
            created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created))
            card |= {"type": "model", "display_name": model, "created_at": created}
            page = {"has_more": False, "first_id": model, "last_id": model}
        return json_response(card if request.path_params else {"object": "list", "data": [card], **page})

    async def _version(self, _: Request) -> Response:
        return json_response({"version": __version__})

    async def _metrics(self, _: Request) -> Response:
        await self._service.counts.flush()
        metrics = await self._service.call_all("metrics", seconds=_SCRAPE_SECONDS)
        return Response(expose(metrics), media_type=CONTENT_TYPE_LATEST)

    async def _stats(self, _: Request) -> Response:
        return json_response(await self._service.call("stats"))

    async def _server_info(self, _: Request) -> Response:
        config, stats = self._service.config, await self._service.call("stats")
        names = {"model_path": config.model, "served_model_name": self._service.model, "version": __version__}
        return json_response(
            asdict(config.without_secrets()) | names | {"context_length": stats["context_length"], "stats": stats}
        )

    async def _model_info(self, _: Request) -> Response:
        config = self._service.config
        paths = {"model_path": config.model, "tokenizer_path": config.tokenizer_path or config.model}
        return json_response(paths | {"is_generation": True, "has_image_understanding": False})

    async def _tokenize(self, request: Request) -> Response:
        body = await self._service.parse(request, read_tokenize)
        tokens = await self._service.call("tokenize", body.prompt, body.adds_special_tokens)
        strings = await self._service.call("name_tokens", tokens) if body.returns_strings else None
        length = await self._context_length()
        return json_response({"count": len(tokens), "max_model_len": length, "tokens": tokens, "token_strs": strings})

    async def _detokenize(self, request: Request) -> Response:
        tokens = await self._service.parse(request, read_detokenize)
        return json_response({"prompt": await self._service.call("detokenize", tokens)})

    async def _context_length(self) -> Any:
        return (await self._service.call("stats"))["context_length"]
