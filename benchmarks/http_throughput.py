"""The service's own overhead: classification throughput on a backbone that costs almost nothing.

The backbone has one layer, width 768, 16 px inputs and random weights. The baselines are two empty routes of
the same service. Each round measures all three routes, and the medians over the rounds are printed.

    python benchmarks/http_throughput.py [--clients 64] [--seconds 3] [--rounds 5] [--image FILE]
"""

import argparse
import io
import re
import selectors
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timm.models import VisionTransformer

from dap_serve import Stack
from dap_service.cli.background import reserve_port, run_in_background
from dap_service.cli.demo import write_digits
from dap_service.cli.launch import build_launch_command
from dap_training import init_base, train_task

CLASSIFY_ROUTE = "POST /v1/classify"
# The first is logged and counted like every API route. BentoML serves the second, outside the API.
EMPTY_ROUTES = ("GET /v2/health/live", "GET /livez")


def create_stack(directory: Path) -> Stack:
    """Return a stack with the free backbone and one task of scikit-learn's digits."""
    torch.manual_seed(0)
    model = VisionTransformer(img_size=16, patch_size=16, embed_dim=768, depth=1, num_heads=12, num_classes=0)
    torch.save(model.state_dict(), directory / "free.pth")
    stack = Stack(directory / "stack")
    init_base(stack, backbone=str(directory / "free.pth"), size=16, mean=(0.5,) * 3, std=(0.5,) * 3)
    stack.add(train_task(write_digits(directory / "digits"), stack, quick=True))
    return stack


def create_image() -> bytes:
    """Return a 64 px JPEG, the size of a EuroSAT tile."""
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).resize((64, 64)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def measure_throughput(port: int, route: str, body: bytes, client_count: int, seconds: float) -> float:
    """Return requests per second from closed-loop clients. Raw sockets keep their CPU cost negligible."""
    request = f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    with ExitStack() as cleanup, selectors.DefaultSelector() as selector:
        for _ in range(client_count):
            connection = cleanup.enter_context(socket.create_connection(("127.0.0.1", port)))
            selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
            connection.sendall(request)
        start_time, response_count = time.perf_counter(), 0
        while selector.get_map():
            for key, _ in selector.select():
                connection, response = key.data
                response += connection.recv(2**16) or b"closed\r\ncontent-length: 0\r\n\r\n"
                headers, separator, content = response.partition(b"\r\n\r\n")
                if not separator or len(content) < int(re.findall(rb"content-length: (\d+)", headers)[0]):
                    continue
                if not headers.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"{route} failed: {response.decode()}")
                response_count += 1
                response.clear()
                if time.perf_counter() - start_time < seconds:
                    connection.sendall(request)
                else:
                    selector.unregister(connection)
        return response_count / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--image", type=Path, help="The file to classify, instead of a 64 px JPEG.")
    arguments = parser.parse_args()
    image = arguments.image.read_bytes() if arguments.image else create_image()
    bodies = {CLASSIFY_ROUTE: image} | dict.fromkeys(EMPTY_ROUTES, b"")
    with tempfile.TemporaryDirectory() as directory:
        port = reserve_port()
        command, environment = build_launch_command(create_stack(Path(directory)), "127.0.0.1", port, 1)
        with run_in_background(
            command, environment, f"http://127.0.0.1:{port}/readyz", Path(directory, "log")
        ):
            measure_throughput(port, CLASSIFY_ROUTE, image, arguments.clients, seconds=1)  # warm-up
            rounds = [
                {
                    route: measure_throughput(port, route, body, arguments.clients, arguments.seconds)
                    for route, body in bodies.items()
                }
                for _ in range(arguments.rounds)
            ]
    print("| route | requests per second | classification ÷ this route |\n|---|---|---|")
    for route in bodies:
        throughput = statistics.median(result[route] for result in rounds)
        ratio = statistics.median(result[CLASSIFY_ROUTE] / result[route] for result in rounds)
        print(f"| `{route}` | {throughput:,.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
