"""The HTTP routes of the KServe v2 inference protocol, and the application that has OpenAI's too, behind one token."""

import hmac
from functools import partial
from hashlib import sha256

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from lahar import __version__
from lahar._server.errors import error_response
from lahar._server.openai.embedding import Embedder
from lahar._server.openai.generating import Generator
from lahar._server.openai.routes import OpenAIRoutes
from lahar._server.protocol import VERSION, shown
from lahar._server.sequences import SequenceOptions
from lahar._server.served import Served
from lahar._server.statistics import Metrics
from lahar.graphs.errors import InputError
from lahar.scheduler.engine import Engine, devices_of
from lahar.scheduler.model import Model

_HEALTH = ("/v2/health/live", "/v2/health/ready")


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    known = "OpenAI's are /v1/chat/completions, /v1/completions, /v1/embeddings and /v1/models. KServe's are under /v2."
    raise HTTPException(404, f"there is no route {shown(scope['path'])}. {known}")


class Routes:
    """The handlers for the served models. Once every device is lost, the health and readiness checks answer 503."""

    def __init__(self, engine: Engine, token: str | None, max_queue: int, max_body: int) -> None:
        self._token, self._max_queue, self._max_body = token, max_queue, max_body
        self._metrics = Metrics(engine)
        self._models: dict[str, Served] = {}
        self._openai = OpenAIRoutes(self._metrics, max_queue, max_body)
        self._devices = devices_of(engine)

    @property
    def _healthy(self) -> bool:
        return not all(device.backend.lost for device in self._devices)

    def add(
        self, name: str, model: Model, options: SequenceOptions, text: Generator | Embedder | None = None
    ) -> Served:
        """With `text`, the name has OpenAI's routes too."""
        served = self._models[name] = Served(name, model, self._metrics, self._max_queue, options)
        if text:
            self._openai.add(served, text)
        return served

    def routes(self) -> list[Route]:
        routes = [Route(path, self._health) for path in _HEALTH]
        routes += [Route("/v2", self._server), Route("/v2/models/stats", self._stats), Route("/metrics", self._scrape)]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(f"{model}/ready", self._ready),
                Route(f"{model}/stats", self._stats),
                Route(model, self._metadata),
            ]
        return routes + self._openai.routes()

    def application(self) -> ASGIApp:
        """Returns the ASGI application. If there is a token, every route but the health checks requires it."""

        async def refuse(request: Request, error: Exception) -> Response:
            return error_response(request, error)

        handlers = dict.fromkeys([Exception, HTTPException, InputError], refuse)
        starlette = Starlette(routes=self.routes(), exception_handlers=handlers)
        starlette.router.redirect_slashes, starlette.router.default = False, _no_route

        async def authenticated(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "websocket":
                await send({"type": "websocket.close"})
            elif scope["path"] in _HEALTH or self._is_authorized(Request(scope)):
                await starlette(scope, receive, send)
            else:
                problem = "this needs the server's token, as 'Authorization: Bearer TOKEN'"
                refusal = HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
                await error_response(Request(scope), refusal)(scope, receive, send)

        return authenticated

    def _is_authorized(self, request: Request) -> bool:
        """Checks the bearer token. It compares digests in constant time, so timing does not even reveal the length."""
        if self._token is None:
            return True
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given, wanted = (sha256(text.encode()).digest() for text in (token.strip(" "), self._token))
        return hmac.compare_digest(given, wanted) and scheme.lower() == "bearer"

    async def _health(self, request: Request) -> Response:
        return JSONResponse({request.scope["path"].split("/")[-1]: self._healthy}, 200 if self._healthy else 503)

    async def _server(self, request: Request) -> Response:
        extensions = ["binary_tensor_data", "statistics", "sequence", "sequence(string_id)"]
        return JSONResponse({"name": "lahar", "version": __version__, "extensions": extensions})

    async def _scrape(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def _metadata(self, request: Request) -> Response:
        return JSONResponse(self._model(request).metadata)

    async def _ready(self, request: Request) -> Response:
        return JSONResponse({"name": self._model(request).name, "ready": self._healthy}, 200 if self._healthy else 503)

    async def _stats(self, request: Request) -> Response:
        models = [self._model(request)] if request.path_params else self._models.values()
        return JSONResponse({"model_stats": [model.statistics.report() for model in models]})

    async def _infer(self, request: Request) -> ASGIApp:
        """Returns an ASGI callable and not a Response, so the request keeps its queue slot while it is answered."""
        model = self._model(request)
        return lambda scope, receive, send: model.respond(request, partial(model.infer, request, self._max_body), send)

    def _model(self, request: Request) -> Served:
        name, wanted = request.path_params["name"], request.path_params.get("version", VERSION)
        if name not in self._models:
            raise HTTPException(404, f"there is no model {shown(name)}. The models are {list(self._models)}.")
        if wanted != VERSION:
            raise HTTPException(404, f"model {name!r} has no version {shown(wanted)}, only {VERSION!r}")
        return self._models[name]
