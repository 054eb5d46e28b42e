"""Three replicas on one stack: the seconds from uploading a task to one of them until all serve it."""

import argparse
import time
from contextlib import ExitStack

from dap_serve import Stack
from dap_serve.maintenance import copy_stack
from datasets import create_parser, get_result
from load_test import HttpClient, run_service
from stacks import list_checkpoints, open_run_stack

REPLICA_COUNT = 3
POLL_SECONDS = 0.02


def measure_propagation(arguments: argparse.Namespace) -> list[dict[str, float]]:
    source, stack = open_run_stack(arguments.work, "eurosat", arguments.kind), Stack(arguments.location)
    copy_stack(source, stack)
    stack.rollback(0)
    image, results = min((arguments.data / "eurosat/test").glob("*/*")).read_bytes(), []
    with ExitStack() as cleanup:
        clients = [HttpClient(cleanup.enter_context(run_service(stack)).port) for _ in range(REPLICA_COUNT)]
        for index, checkpoint in enumerate(list_checkpoints(source)):
            start_time = time.perf_counter()
            version = clients[index % REPLICA_COUNT].add_task(checkpoint.data)
            upload_seconds = time.perf_counter() - start_time
            for client in clients:
                while client.send_request("GET", "/v1/status")["version"] != version:
                    time.sleep(POLL_SECONDS)
                assert client.classify_image(image)["version"] == version
            results.append(
                {"upload_seconds": upload_seconds, "total_seconds": time.perf_counter() - start_time}
            )
    return results


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("location", help="for the shared stack: an empty s3:// prefix or directory")
    parser.add_argument("--kind", choices=["default", "quick"], default="default")
    arguments = parser.parse_args()
    get_result(arguments, "replicas", measure_propagation, arguments)


if __name__ == "__main__":
    main()
