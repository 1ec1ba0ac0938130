import pytest
from support.projects import Project


@pytest.fixture
def project(tmp_path, model_dir):
    return Project(tmp_path, model_dir)
