"""Arrays, and the data sets of PyTorch and Hugging Face, give a batch in one call."""

import pytest
from numpy.testing import assert_array_equal

from jaxgd._train.data.rows import RowReader
from tests.train.problems import regression

X, Y = regression(20)
NUMBERS = [7, 0, 19, 3]


def read_in_one_call(dataset):
    reader = RowReader(dataset, "data")
    reader._stack = None  # so that reading row by row would fail
    return reader.read(NUMBERS)


def test_an_array():
    assert_array_equal(read_in_one_call(X), [X[NUMBERS]])


def test_a_tensor_data_set_and_its_subset_but_not_a_subclass_that_changes_rows():
    torch = pytest.importorskip("torch")
    tensors = torch.tensor(X), torch.tensor(Y)
    whole = torch.utils.data.TensorDataset(*tensors)
    backwards = torch.utils.data.Subset(whole, torch.arange(19, -1, -1))
    for dataset, expected in ((whole, (X, Y)), (backwards, (X[::-1], Y[::-1]))):
        for found, x in zip(read_in_one_call(dataset), expected, strict=True):
            assert_array_equal(found, x[NUMBERS])

    class Centred(torch.utils.data.TensorDataset):
        def __getitem__(self, number):
            x, y = super().__getitem__(number)
            return x - x.max(), y

    found = RowReader(Centred(*tensors), "data").read(NUMBERS)
    assert_array_equal(found[0], (X - X.max(1, keepdims=True))[NUMBERS])


def test_a_hugging_face_data_set_with_flat_or_nested_columns():
    datasets = pytest.importorskip("datasets")
    found = read_in_one_call(datasets.Dataset.from_dict({"y": Y, "x": X}))
    assert_array_equal(found[0], X[NUMBERS])
    assert_array_equal(found[1], Y[NUMBERS])
    nested = datasets.Dataset.from_list([{"row": {"x": x, "y": x[0]}} for x in X])
    assert_array_equal(RowReader(nested, "data").read(NUMBERS)[0], X[NUMBERS])


@pytest.mark.parametrize(
    ("row", "message"),
    [([1], r"shape \(1,\) in row 19, but \(2,\) in row 0"), (None, "row 19 of data has the struc")],
)
def test_a_bad_row_of_such_a_batch_is_named(row, message):
    datasets = pytest.importorskip("datasets")
    reader = RowReader(datasets.Dataset.from_dict({"ids": [[1, 2]] * 19 + [row]}), "data")
    with pytest.raises(ValueError, match=message):
        reader.read(NUMBERS)
