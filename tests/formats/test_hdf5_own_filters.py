"""Arrays behind filters that only HDF5 itself can undo."""

import h5py
import numpy as np
import pytest

import anyrec


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("axis", [0, 1])
def test_scattered_samples_of_a_scaled_array(tmp_path, depth, axis):
    x = np.arange(40 * 40, dtype=">i2").reshape(40, 40)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(depth, depth), scaleoffset=0)
    rows = [39, 0, 2, 3, 20, 21, 2, 7, 30]
    found = anyrec.open(tmp_path / "x.h5", sample_axis=axis).read(rows)["x"]
    assert found.tolist() == np.moveaxis(x, axis, 0)[rows].tolist()
