"""Helps to rebuild other tools' layouts, and to open them as their errors advise."""

import re

import h5py
import numpy as np

import anyrec
from tests import helpers


def ramp(n, *shape, dtype="f4"):
    return (np.arange(np.prod(shape)).reshape(shape) % 50 + n).astype(dtype)


def picture(n):
    return helpers.pixels(n, (6, 8))


def png(n):
    return helpers.encoded(picture(n))


def h5(path, arrays, attrs=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, value in arrays.items():
            if options:
                file.create_dataset(name, data=value, **options)
            else:
                file[name] = value
        for name, notes in (attrs or {}).items():
            file[name].attrs.update(notes)
    return path


def db(path, records):
    return helpers.write_lmdb(path, {str(key).encode(): value for key, value in records.items()})


def calls(error):
    return re.findall(r"(?m)^  (anyrec\.open\(.*\))$", str(error))


def advised(path, **options):
    """Open with these options, or else by the first call that the error spells out."""
    try:
        return anyrec.open(path, **options)
    except anyrec.Error as error:
        assert len(str(error)) < 3000
        assert calls(error), error
        return eval(calls(error)[0])


def assert_holds(sample, wanted):
    for name, value in wanted.items():
        np.testing.assert_array_equal(sample[name], value, err_msg=name)
        assert np.shape(sample[name]) == np.shape(value)
