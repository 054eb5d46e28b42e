import subprocess

from helpers.processes import BIN, TOKEN


def test_generated_requests_cause_no_server_error(service, tmp_path):
    """503 is expected for an emptied stack, and for a `min_version` that does not exist yet."""
    (tmp_path / "schemathesis.toml").write_text(
        '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", 503]\n'
    )
    command = [
        BIN / "schemathesis",
        "run",
        f"{service.url}/openapi.json",
        "--header",
        f"Authorization: Bearer {TOKEN}",
    ]
    command += ["--checks", "not_a_server_error,response_schema_conformance", "--phases", "coverage,fuzzing"]
    command += ["--seed", "1", "--max-examples", "20", "--request-timeout", "30"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
