"""A fit runs on one BLAS thread, and leaves the user's own setting as it was."""

import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import analysis_utils as au
from analysis_utils.gemm.model import fitted_model, fitting
from analysis_utils.threads import one_blas_thread

TABLE = pd.DataFrame({"m": 4096, "n": [1024, 2048, 4096], "k": 4096, "tflops": 200.0})


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_threads():
    with threadpool_limits(2, user_api="blas"):
        if blas_threads() != {2}:
            pytest.skip("this BLAS has no threads to set")
        yield


def test_a_fit_has_one_thread_and_gives_the_others_back(monkeypatch):
    seen, initial = [], fitting.initial
    monkeypatch.setattr(fitting, "initial", lambda *a: seen.append(blas_threads()) or initial(*a))
    fitted_model.fit(TABLE)
    assert seen == [{1}] and blas_threads() == {2}


def test_a_fit_that_fails_gives_them_back():
    with pytest.raises(au.InputError):
        fitted_model.fit(TABLE.drop(columns="k"))
    assert blas_threads() == {2}


def test_fits_that_overlap_give_them_back():
    first, second = one_blas_thread(), one_blas_thread()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
    assert blas_threads() == {2}
