import os
import subprocess
import sys

import numpy as np
from hypothesis import given, strategies
from support import seeds

from streamspot.nn.dense import Dense


@given(
    seed=seeds,
    row_count=strategies.integers(0, 20),
    pair_count=strategies.integers(1, 40),
    output_count=strategies.integers(1, 70),
    quantized=strategies.booleans(),
)
def test_dense_equals_matrix_product_at_any_scale(
    seed, row_count, pair_count, output_count, quantized
):
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-4, 4)
    rows = rng.normal(0, scale, (row_count, 2 * pair_count)).astype(np.float32)
    weights = rng.normal(size=(2 * pair_count, output_count)).astype(np.float32)
    weights[:, 0] = rows[0] / scale if row_count else 0  # gives the largest possible sum
    bias = rng.normal(0, scale, output_count).astype(np.float32)
    actual = Dense(weights, bias, quantized=quantized)(rows)
    tolerance = scale * (0.02 if quantized else 1e-4)
    np.testing.assert_allclose(actual, rows @ weights + bias, atol=tolerance)


def test_dense_is_correct_on_cpu_without_avx(tmp_path):
    script = (
        "import numpy as np; from streamspot.nn.dense import Dense;"
        "x = np.random.default_rng(0).normal(size=(14, 14)).astype('f');"
        "np.testing.assert_allclose(Dense(x, quantized=True)(x), x @ x, atol=0.01)"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
