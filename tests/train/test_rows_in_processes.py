import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.train.problems import batches_of, plain_sgd, regression
from tests.train.test_processes import answer, free_port, started


@pytest.fixture(scope="module")
def answers():
    port = free_port()
    with started(port, 0, module="rows_job") as a, started(port, 1, module="rows_job") as b:
        return answer(a), answer(b)


def test_each_process_reads_only_its_share_of_each_batch(answers):
    batches = list(batches_of(103, 10, 10))
    for found, share in zip(answers, np.split(np.array(batches), 2, axis=1), strict=True):
        assert_array_equal(found["read"], share.ravel())
        assert_allclose(found["params"], plain_sgd(regression(), 0.05, batches)[0][-1], rtol=1e-12)


def test_processes_with_different_parts_of_a_data_set_are_told_so(answers):
    assert all("the processes' data differ in their values" in x["parts"] for x in answers)


def test_processes_at_different_votes_are_told_so(answers):
    for rank, found in enumerate(answers):
        assert (
            f"out of step: this one is at 'place {rank}', and process {1 - rank}" in found["tags"]
        )
