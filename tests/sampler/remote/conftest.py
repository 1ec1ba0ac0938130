import pytest
from support.engines.rig import Rig


@pytest.fixture
def rig(tmp_path, model_dir):
    return Rig(tmp_path, model_dir)


@pytest.fixture(params=["vllm", "sglang"])
def each_engine(request, rig):
    rig.engine = request.param


@pytest.fixture(params=["0.26", "0.30"])
def each_vllm(request, rig):
    rig.release = request.param
