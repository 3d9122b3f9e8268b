import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

import anyrec
from anyrec.storage.filesystems import file_system
from tests.helpers import picture_file, write_tree
from tests.servers import MOTO, s3_server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has a cache folder of its own, and runs under no launcher."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ANYREC_CACHE", str(folder))
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "PMI_", "WORLD_SIZE", "RANK"))]:
        monkeypatch.delenv(name)
    return folder


@pytest.fixture(scope="session")
def s3():
    if not MOTO.exists():
        pytest.skip("needs the S3 server that `make test` installs")
    with s3_server() as variables:
        os.environ.update(variables)
        system = file_system("s3://")[0]
        if system.connect().meta.endpoint_url != variables["AWS_ENDPOINT_URL"]:  # which sends no request
            pytest.skip("this botocore ignores AWS_ENDPOINT_URL, and would reach for the real S3")
        yield system


@pytest.fixture
def tree(tmp_path):
    """Three class folders of small JPEGs and PNGs."""
    return write_tree(tmp_path / "tree")


@pytest.fixture
def numbered(tmp_path):
    """Makes a dataset whose sample i has the label i, and a picture."""

    def make(count, name="numbered.rec", size=(24, 32)):
        with anyrec.Writer(tmp_path / name) as writer:
            for at in range(count):
                writer.write({"image": picture_file(at, "JPEG", size), "label": at}, key=f"{at}.jpg")
        return anyrec.open(tmp_path / name)

    return make


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("needs chromium and chromedriver")
    from tests.browsing import chromium

    with chromium() as driver:
        yield driver
