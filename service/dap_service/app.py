"""The BentoML service. BentoML runs the workers and the probes; the routes are a mounted FastAPI app."""

import bentoml

from dap_serve.engines.onnx_runtime import import_onnxruntime
from dap_serve.stack.stack import Stack

from . import server
from .http.api import API_PATH_PREFIXES, create_api
from .http.routes import bentoml_client
from .log_config import configure_logging
from .settings import Settings
from .worker import Worker

server.configure_process()
settings = Settings.from_environment()
api = create_api(settings)


@bentoml.service(
    name="dap",
    workers=settings.workers,
    metrics={"enabled": False},  # they are labelled by raw path, so their cardinality is unbounded
    logging={"access": {"enabled": False}},
)
@bentoml.asgi_app(api)
class Dap:
    """An image classifier that keeps learning."""

    @bentoml.on_deployment
    def prepare_supervisor() -> None:
        """Validate the installation and DAP_STACK once: an error in a worker would restart it forever."""
        import_onnxruntime()
        Stack(settings.stack)
        server.register_supervisor()

    def __init__(self) -> None:
        configure_logging()
        server.watch_supervisor()
        self.worker = api.state.worker = Worker(settings)

    async def __is_ready__(self) -> bool:  # async, since every thread may be blocked on the store
        return self.worker.is_ready

    @bentoml.on_shutdown
    def stop_worker(self) -> None:
        self.worker.stop()


server.wrap_application(api, API_PATH_PREFIXES, settings.allowed_hosts)
server.list_endpoint(bentoml_client.describe_endpoint())
