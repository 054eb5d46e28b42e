import weakref

import pytest

from dap_serve import Classifier, Stack
from dap_serve.errors import NotFoundError
from dap_serve.inference.loader import MAX_CACHED_VERSIONS
from helpers.processes import wait_until


def test_poll_thread_survives_unexpected_exception(create_stack, checkpoints, monkeypatch):
    stack = create_stack("low")
    monkeypatch.setattr(stack.store, "is_remote", True)  # starts the thread
    loader = Classifier(stack).loader
    with monkeypatch.context() as patch:
        patch.setattr(stack.store, "exists", lambda key: 1 / 0)
        assert "ZeroDivisionError" in wait_until(lambda: loader.load_error)
    Stack(stack.location).add(checkpoints["mid"])
    wait_until(lambda: loader.loaded_version == 2 and loader.load_error is None)


def test_get_version_keeps_bounded_number_loaded(create_stack):
    stack = create_stack("low")
    for index in range(MAX_CACHED_VERSIONS + 2):
        stack.set_unknown_rate(index / 1000)
    empty_version, loader = stack.remove("low").version, Classifier(stack).loader
    references = [weakref.ref(loader.get_version(version)) for version in range(1, empty_version)]
    loaded = [snapshot.version for reference in references if (snapshot := reference())]
    assert loaded == list(range(empty_version - MAX_CACHED_VERSIONS, empty_version))
    for version in (empty_version, empty_version + 1):
        with pytest.raises(NotFoundError, match=str(version)):
            loader.get_version(version)
