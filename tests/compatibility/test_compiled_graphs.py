"""A format-1 base keeps its id when `dap stack compile` adds graphs, so its copies can differ in them."""

import shutil

import pytest

from dap_export import compile_base, export
from dap_serve import Classifier, Stack
from dap_serve.clients.http import HttpStackClient
from dap_serve.maintenance import copy_stack
from dap_training import train_task
from helpers.processes import FIXTURES, run_service


@pytest.fixture(scope="module")
def compiled_stack(tmp_path_factory):
    stack = copy_uncompiled_stack(tmp_path_factory.mktemp("compiled"))
    compile_base(stack.base)
    return stack


def copy_uncompiled_stack(directory):
    return Stack(shutil.copytree(FIXTURES / "format1-generator/stack", directory / "stack"))


def test_uncompiled_base_serves_and_exports_task_with_exits(compiled_stack, data, images, tmp_path):
    stack = copy_uncompiled_stack(tmp_path)
    stack.rollback(0)
    stack.add(train_task(data / "high", compiled_stack, quick=True))
    classifier = Classifier(stack)
    assert classifier.get_snapshot().router.exits
    assert not any(prediction.early_exit for prediction in classifier.predict(images))
    export(stack, tmp_path / "model.onnx", precision="fp32", images=data / "high")  # checks the parity


def test_http_client_downloads_base_again_after_compile(compiled_stack, tmp_path):
    stack = copy_uncompiled_stack(tmp_path)
    with run_service(stack, tmp_path) as service:
        client = HttpStackClient(service.url)
        assert len(client.get_base().get_graph_digests("int8")) == 1
        copy_stack(compiled_stack, stack)
        assert client.get_base().get_graph_digests("int8") == compiled_stack.base.get_graph_digests("int8")
