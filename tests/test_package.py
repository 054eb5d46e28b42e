import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import yaml

from helpers.processes import BIN, ROOT, run_dap, run_service

# As sitecustomize.py, this hides the training libraries. None in sys.modules would break SciPy.
WITHOUT_TRAINING = """
from importlib.machinery import PathFinder
find_spec, hidden_names = PathFinder.find_spec, {"torch", "timm", "onnx", "sklearn"}
PathFinder.find_spec = lambda name, *args: None if name in hidden_names else find_spec(name, *args)
"""


def test_python_version_is_consistent():
    version = (ROOT / ".python-version").read_text().strip()
    assert (
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"] == f">={version}"
    )
    assert yaml.safe_load((ROOT / "bentofile.yaml").read_text())["docker"]["python_version"] == version
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        assert set(re.findall(r"\bpython(3\.\d+)", path.read_text())) <= {version}, path


def test_wheel_predicts_and_serves_without_torch(full_stack, checkpoints, data, images, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "tests", "build", "*.egg-info", "*.pt", "*.onnx"),
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source], check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name for path in site.glob("*") if "." not in path.name} == {
        "dap_serve",
        "dap_export",
        "dap_training",
        "dap_service",
    }
    assert (site / "dap_training/evaluation/report.html").exists()
    (site / "sitecustomize.py").write_text(WITHOUT_TRAINING)
    environment = {"PYTHONPATH": str(site), "DAP_STACK": full_stack.location}

    assert (
        json.loads(run_dap("predict", images[0], "--json", cwd=tmp_path, **environment).stdout)["label"]
        == "0"
    )
    checkpoints["low"].save(tmp_path / "low.pt")
    run_dap("eval", data / "test", "--ckpt", "low.pt", "--report", "report.html", cwd=tmp_path, **environment)
    assert "dap-serve[train]" in run_dap("export", cwd=tmp_path, code=1, **environment).stderr
    with run_service(full_stack, tmp_path, [BIN / "dap", "serve"], tmp_path, **environment) as service:
        assert service.find_processes("worker.service")[0].cwd() == str(site)
        assert service.classify(images[0]).is_success
        assert service.anonymous_client.get("/page/style.css").is_success
        assert "dap-serve[train]" in service.write_client.post("/v1/jobs?name=a").json()["error"]
