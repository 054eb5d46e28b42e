"""Object storage that accepts connections and never responds."""

from contextlib import ExitStack

import httpx
import psutil

from dap_serve import Stack
from dap_serve.maintenance import copy_stack
from helpers.processes import has_response, read_status_code, run_service


def test_stalled_store_blocks_only_requests_that_need_it(prefix, create_stack, checkpoints, images, tmp_path):
    copy_stack(create_stack("low"), stack := Stack(prefix))
    (store_process,) = [child for child in psutil.Process().children() if child.name() == "weed"]
    image = images[0].read_bytes()
    with run_service(stack, tmp_path, DAP_QUEUE="8") as service, ExitStack() as cleanup:
        service.write_client.post("/v1/tasks", content=checkpoints["mid"].data).raise_for_status()
        store_process.suspend()
        cleanup.callback(store_process.resume)
        listing = b"GET /v1/tasks HTTP/1.1\r\nHost: localhost\r\n\r\n"
        pending = [service.connect(listing) for _ in range(60)]  # more than the thread pool holds
        pending += [service.start_upload(image, path="/v1/classify?min_version=3") for _ in range(8)]
        for connection in pending:
            cleanup.enter_context(connection)

        service.anonymous_client.timeout = httpx.Timeout(15)
        for path in ("/metrics", "/v1/status", "/readyz", "/"):
            assert service.anonymous_client.get(path).is_success
        assert service.classify(images[0]).json()["version"] == 2
        assert service.classify(images[0], min_version=2).is_success
        assert not any(map(has_response, pending))

        store_process.resume()
        assert list(map(read_status_code, pending)) == [200] * 60 + [503] * 8
