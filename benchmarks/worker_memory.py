"""A worker's peak memory under requests that are costly for their size. Linux only.

python benchmarks/worker_memory.py STACK
"""

import io
import re
import socket
import struct
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import psutil
from PIL import ExifTags, Image

from dap_serve import Stack
from dap_service.cli.background import reserve_port, run_in_background
from dap_service.cli.launch import build_launch_command

MB = 2**20
SIDE = 11_300  # just below the limit of 128 megapixels


def encode_image(mode: str, size: tuple[int, int], image_format: str, **options: object) -> bytes:
    Image.new(mode, size, (0, 128, 128, 200)[: len(mode)]).save(
        buffer := io.BytesIO(), image_format, **options
    )
    return buffer.getvalue()


def create_webp() -> bytes:
    """Return a lossless WebP of one colour. Its pixels take no bits, so only its dimensions need changing."""
    data = bytearray(encode_image("RGB", (1, 1), "WEBP", lossless=True))
    struct.pack_into("<I", data, 21, (SIDE - 1) | (SIDE - 1) << 14)
    return bytes(data)


def post_concurrently(port: int, count: int, **content: object) -> list[int]:
    def post(_: int) -> int:
        url = f"http://127.0.0.1:{port}/v1/classify"
        return httpx.post(url, timeout=300, trust_env=False, verify=False, **content).status_code

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(post, range(count)))


def stall_connections(port: int, count: int, data: bytes) -> list[int]:
    with ExitStack() as cleanup:
        for _ in range(count):
            cleanup.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(data)
        time.sleep(3)
    return []


def create_cases(port: int) -> dict[str, Callable[[], list[int]]]:
    post, stall = partial(post_concurrently, port), partial(stall_connections, port)
    photo, exif = encode_image("RGB", (4000, 3000), "PNG"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = encode_image("RGBA", (SIDE, SIDE), "PNG", exif=exif)
    profiles = [encode_image("RGB", (64, 64), "JPEG", icc_profile=bytes([n]) * 15 * MB) for n in range(12)]
    start = b"POST /v1/classify HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2000000\r\n"
    return {
        "a form of 100 truncated 12 MP PNGs": partial(post, 1, files=[("image", photo[:-200])] * 100),
        "4 WebP files of 128 MP, 40 bytes each": partial(post, 4, content=create_webp()),
        "4 rotated RGBA PNGs of 128 MP": partial(post, 4, content=rotated),
        "12 JPEGs with 15 MB ICC profiles": partial(post, 1, files=[("image", data) for data in profiles]),
        "4 JSON bodies of 47 MB": partial(post, 4, content=b'{"image": "%s"}' % (b"A" * 47 * MB)),
        "2 files of 250 MB": partial(post, 2, content=photo.ljust(250 * MB, b"\0")),
        "500 uploads stalled at 1 MB": partial(stall, 500, start + b"\r\n" + bytes(MB - 1)),
        "500 connections stalled in 30 KB of headers": partial(stall, 500, start + b"X: " + b"a" * 30_000),
    }


def read_memory_mb(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // 1024


def main(location: str) -> None:
    port = reserve_port()
    cases = create_cases(port)
    separate_cases = list(cases.values())

    def run_all_cases() -> list[int]:
        with ThreadPoolExecutor(len(separate_cases)) as pool:
            return [code for codes in pool.map(lambda case: case(), separate_cases) for code in codes]

    command, environment = build_launch_command(Stack(location), "127.0.0.1", port, 1)
    probe_url = f"http://127.0.0.1:{port}/readyz"
    print("| requests | idle, MB | peak above idle, MB | status codes |\n|---|---|---|---|")
    for name, run_case in (cases | {"all of these at once": run_all_cases}).items():
        with (  # a new worker for each case, since the allocator keeps some freed memory
            tempfile.TemporaryDirectory() as directory,
            run_in_background(command, environment, probe_url, Path(directory, "log")) as process,
        ):
            (worker,) = psutil.Process(process.pid).children()
            Path(f"/proc/{worker.pid}/clear_refs").write_text("5")  # resets VmHWM
            idle_mb = read_memory_mb(worker.pid, "VmRSS")
            status_codes = dict(Counter(run_case()))
            peak_mb = read_memory_mb(worker.pid, "VmHWM") - idle_mb
        print(f"| {name} | {idle_mb} | {peak_mb:,} | {status_codes} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
