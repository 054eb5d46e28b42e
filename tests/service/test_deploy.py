"""The files under deploy/, checked against a running service."""

import json
import os
import re
import shutil

import httpx
import pytest
import yaml

from dap_service.cli.background import reserve_port, run_in_background
from helpers.processes import BIN, ROOT, run_dap, run_service, wait_until

MONITORING = ROOT / "deploy" / "monitoring"


def list_dashboard_queries():
    panels = json.loads((MONITORING / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$instance", ".*").replace("$__rate_interval", "1m") for query in queries]


def test_dashboard_and_alerts_use_exported_metric_names(service, images):
    service.classify(images[0])
    text = " ".join([*list_dashboard_queries(), (MONITORING / "alerts.yaml").read_text()])
    used_names = set(re.findall(r"\bdap_\w+", text))
    assert {"dap_fault", "dap_request_seconds_bucket"} <= used_names
    assert used_names <= {name for name, *_ in service.read_metrics()}


def test_gpu_rollout_needs_no_spare_gpu():
    strategy = yaml.safe_load((ROOT / "deploy" / "gpu.yaml").read_text())["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")
def test_prometheus_scrapes_with_read_token_and_raises_alerts(create_stack, images, tmp_path):
    stack, url = create_stack("low"), f"http://127.0.0.1:{reserve_port()}"
    with run_service(stack, tmp_path, DAP_READ_TOKEN="reader") as service:
        service.anonymous_client.headers["Authorization"] = "Bearer reader"
        config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
        (job,) = config["scrape_configs"]
        del job["kubernetes_sd_configs"]  # replaced by the labels that it would discover
        labels = {
            "__meta_kubernetes_pod_label_app": "dap",
            "__meta_kubernetes_pod_container_port_name": "http",
        }
        job["static_configs"] = [{"targets": [service.url.removeprefix("http://")], "labels": labels}]
        job["authorization"]["credentials_file"] = "token"
        (tmp_path / "token").write_text("reader")
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(MONITORING / "alerts.yaml", tmp_path)
        command = ["prometheus", f"--web.listen-address={url.removeprefix('http://')}"]
        with (
            run_in_background(command, dict(os.environ), url, tmp_path / "prometheus.log", tmp_path),
            httpx.Client(base_url=f"{url}/api/v1", trust_env=False) as prometheus,
        ):

            def has_data(query):
                service.classify(images[0])
                response = prometheus.get("query", params={"query": query})
                return response.is_success and response.json()["data"]["result"]

            def list_alerts():
                service.classify(images[0])
                return {
                    alert["labels"]["alertname"]
                    for alert in prometheus.get("alerts").json()["data"]["alerts"]
                }

            for query in list_dashboard_queries():
                wait_until(lambda query=query: has_data(query))
            wait_until(lambda: not list_alerts())
            shutil.rmtree(stack.location)
            wait_until(lambda: list_alerts() == {"DapStackFault", "DapServerErrors"})


def test_kubernetes_manifests_match_schemas():
    files = sorted((ROOT / "deploy").glob("*.yaml"))
    assert run_dap("--strict", *files, program=BIN / "kubernetes-validate").stdout.count("passed") == 5
