"""Ports for servers that run as subprocesses."""

import socket

from dap_service.cli.background import reserve_port


def test_reserved_ports_are_distinct_and_can_be_bound():
    ports = [reserve_port() for _ in range(500)]  # without the reservation, about 20 repeat on Linux
    assert len(set(ports)) == len(ports)
    with socket.create_server(("127.0.0.1", ports[0])) as server:
        assert server.getsockname()[1] == ports[0]
