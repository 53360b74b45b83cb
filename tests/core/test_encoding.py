import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgd._core import encoding, storage

DTYPES = [bool, np.int16, np.complex64, np.complex128, np.longdouble, "datetime64[s]"]
DTYPES += [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4]


def through_a_file(path, x):
    arrays = {}
    storage.write(path, "thing", 1, encoding.pack(x, arrays), arrays)
    return encoding.unpack(*storage.read(path, {"thing": 1})[1:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_any_dtype_comes_back_from_a_file(tmp_path, dtype, shape):
    x = np.arange(1, 1 + np.prod(shape, dtype=int)).astype(dtype).reshape(shape).T
    for back in (through_a_file(tmp_path / "x", x), encoding.decode(encoding.encode(x), x.dtype)):
        assert (back.dtype, back.shape, back.tolist()) == (x.dtype, x.shape, x.tolist())


def test_a_key_keeps_its_kind(tmp_path):
    keys = jax.random.split(jax.random.key(3, impl="rbg"))
    assert (through_a_file(tmp_path / "keys", keys) == keys).all()
