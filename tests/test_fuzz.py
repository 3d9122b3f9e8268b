import pytest

from tests.helpers import python

ROUNDS = {
    "frames": 300,
    "index": 300,
    "tar": 300,
    "zip": 500,
    "parquet": 300,
    "tfrecord": 100,
    "small.npy": 200,
    "small.npz": 300,
    "small.jsonl": 200,
    "small.arrow": 300,
    "example": 2000,
    "arrow": 3000,
    "datum": 5000,
    "sagemaker": 5000,
    "pickle": 5000,
    "msgpack": 3000,
    "layers": 3000,
    "filters": 1500,
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ROUNDS)
def test_a_parser_ends_in_a_value_or_in_our_error(target):
    refused = int(python("from tests.fuzz import *; main(*sys.argv[1:])", target, ROUNDS[target]))
    assert 0 < refused < ROUNDS[target]
