import os
import shutil

import pytest
from hypothesis import settings

# Tiny models gain nothing from threads, and spinning ones slow a busy machine to a crawl.
os.environ["OMP_NUM_THREADS"] = "1"
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before anything imports Triton

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    from support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def project(tmp_path, model_dir):
    from support.projects import Project

    return Project(tmp_path, model_dir)
