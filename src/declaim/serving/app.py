"""The ASGI app of a module."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Literal

from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError
from declaim.core.optional_dependencies import require_extra
from declaim.core.validation import require_int, require_positive
from declaim.modules.module import Module
from declaim.modules.state.program_hash import compute_program_hash
from declaim.serving.conversations import Conversations
from declaim.serving.errors import HttpError, report_run_failure
from declaim.serving.openapi import ServiceSchema
from declaim.serving.store import StoreError, create_store
from declaim.serving.streamed_predictors import find_streamed_paths

with require_extra("serve", "Serving"):
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route, Router

    from declaim.serving.auth import RequestAuthorizer
    from declaim.serving.endpoint import RunEndpoint, create_error_response, create_json_response
    from declaim.serving.metrics import METRICS_CONTENT_TYPE, Metrics
    from declaim.serving.monitoring import RequestMonitor, create_trace_directory, get_request_report
    from declaim.serving.runs import Service

type _Handler = Callable[[Request], Awaitable[Response]]


def create_app(
    module: Module,
    *,
    token: str | Literal[False] | None = None,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
    max_body_bytes: int = 8 * 2**20,
    max_concurrency: int = 256,
    streamed: Collection[str] | None = None,
    media_urls: bool = False,
    store: StrPath | None = None,
    approval_timeout: float = 15 * 60,
    conversations: bool = False,
    conversation_timeout: float = 24 * 3600,
    trace_directory: StrPath | None = None,
) -> ServedApp:
    """Create an ASGI app: `POST /run`, `/stream` and `/resume`, and `GET /openapi.json`, `/healthz` and `/metrics`.

    Args:
        module: The module to serve.
        token: The bearer token that clients must send. With None, the app accepts loopback connections only. Pass
            False if your own app authenticates requests.
        allowed_hosts: The host names to accept besides localhost.
        allowed_origins: The other origins whose pages may send requests.
        max_body_bytes: The maximum size of a request body. A larger one gets status 413.
        max_concurrency: The maximum number of concurrent runs. Further requests get status 429.
        streamed: The paths of the predictors whose text is streamed to clients. By default, those whose result
            `module` returns unchanged.
        media_urls: Whether clients may pass media by URL, which the model's host then fetches.
        store: The SQLite file or `postgresql://` URL that holds waiting runs and conversations. By default, the
            value of `DECLAIM_STORE`, or else a file in the user's state directory.
        approval_timeout: The seconds after which a run that waits for an approval is deleted.
        conversations: Whether clients may have the server keep the module's `History` input, by id.
        conversation_timeout: The seconds after its last turn at which a conversation is deleted.
        trace_directory: A directory that receives a trace file for each run. The files contain prompts.
    """
    if not isinstance(module, Module):
        raise ConfigurationError(f"module must be a Module, got {type(module).__name__}. Wrap it with module(fn).")
    predictor_paths = [path for path, _ in module.named_predictors()]
    if unknown_paths := sorted(set(streamed or ()) - set(predictor_paths)):
        raise ConfigurationError(
            f"streamed contains {unknown_paths[0]!r}, but the predictors are: {', '.join(predictor_paths)}."
        )
    if streamed is None:
        streamed = find_streamed_paths(module)
    authorizer = RequestAuthorizer(token, allowed_hosts, allowed_origins)
    run_store = create_store(store)
    require_positive("approval_timeout", approval_timeout)
    require_positive("conversation_timeout", conversation_timeout)
    service = Service(
        module=module,
        schema=ServiceSchema(module),
        program_hash=compute_program_hash(module),
        streamed=streamed,
        media_urls=media_urls,
        store=run_store,
        approval_timeout=approval_timeout,
        conversations=Conversations(module, run_store, conversation_timeout) if conversations else None,
        trace_directory=None if trace_directory is None else create_trace_directory(trace_directory),
    )
    endpoint = RunEndpoint(authorizer, service, max_body_bytes, require_int("max_concurrency", max_concurrency))
    metrics = Metrics()
    routes = _create_routes(service, authorizer, endpoint, metrics, requires_token=bool(token))
    return ServedApp(routes, service, metrics)


class ServedApp(RequestMonitor):
    """The result of `create_app`. `store` is its store."""

    def __init__(self, routes: list[Route], service: Service, metrics: Metrics) -> None:
        super().__init__(Router(routes, redirect_slashes=False), service.program_hash, metrics)
        self.store = service.store


def _create_routes(
    service: Service, authorizer: RequestAuthorizer, endpoint: RunEndpoint, metrics: Metrics, *, requires_token: bool
) -> list[Route]:
    conversations = service.conversations

    def create_route(path: str, method: str, handler: _Handler, *, is_public: bool = False) -> Route:
        async def handle_request(request: Request) -> Response:
            try:
                authorizer.check_host_and_origin(request)
                if not is_public:
                    authorizer.check_token(request)
                return await handler(request)
            except HttpError as error:
                return create_error_response(error)
            except StoreError as error:
                return create_error_response(report_run_failure(error, get_request_report(request.scope).request_id))

        return Route(path, handle_request, methods=[method])

    async def get_openapi(request: Request) -> Response:
        document = service.schema.build_openapi(
            root_path=request.scope.get("root_path", ""),
            requires_token=requires_token,
            history_name=conversations.history_name if conversations else None,
        )
        return create_json_response(document)

    async def get_health(request: Request) -> Response:
        return create_json_response({"status": "ok"})

    async def get_metrics(request: Request) -> Response:
        return Response(metrics.render_text(), media_type=METRICS_CONTENT_TYPE)

    async def delete_conversation(request: Request) -> Response:
        assert conversations is not None
        await conversations.delete_conversation(request.path_params["id"])
        return Response(status_code=204)

    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path in ("/run", "/stream", "/resume")),
        create_route("/openapi.json", "GET", get_openapi),
        create_route("/healthz", "GET", get_health, is_public=True),
        create_route("/metrics", "GET", get_metrics),
    ]
    if conversations:
        routes.append(create_route("/conversations/{id}", "DELETE", delete_conversation))
    return routes
