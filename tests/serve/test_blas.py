from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from threadpoolctl import ThreadpoolController

from dap_serve.utils.blas import _SingleThreadedBlas


def test_blas_limit_is_set_and_restored_by_any_thread():
    controller, limit = ThreadpoolController().select(internal_api="openblas"), _SingleThreadedBlas()
    if not controller.lib_controllers:
        pytest.skip("needs OpenBLAS")

    def get_thread_counts():
        return {library["num_threads"] for library in controller.info()}

    with controller.limit(limits=2), ThreadPoolExecutor(1) as executor:
        executor.submit(limit.__enter__).result()
        with limit:
            executor.submit(limit.__exit__).result()
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {2}


def test_blas_limit_does_not_block_other_threadpoolctl_callers():
    controller = ThreadpoolController().select(internal_api="openblas")
    with ThreadPoolExecutor(1) as executor, ExitStack() as cleanup:
        executor.submit(cleanup.enter_context, _SingleThreadedBlas()).result()
        with controller.limit(limits=2):
            assert all(library["num_threads"] == 2 for library in controller.info())
