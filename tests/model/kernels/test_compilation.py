import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = 99 * 1024  # of consumer cards, which run the same code with less than an A100's 163 KiB


def compile_for(capability, tmp_path):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_for.py")
    search_path = os.pathsep.join([str(script.parents[2]), *sys.path])
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": search_path,
    }
    done = subprocess.run(
        [sys.executable, script, capability], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_hoppers_own_tiles_fit_in_its_shared_memory(tmp_path):
    kernels = compile_for("90", tmp_path)["kernels"]
    assert {name.partition(".")[0] for name, _ in kernels} == {
        "paged_attention",
        "skinny_gemm",
        "tree_attention",
    }
    assert SHARED_MEMORY < max(shared for _, shared in kernels) <= 227 * 1024


def test_kernels_compile_for_sm80_once_whatever_the_batch(tmp_path):
    report = compile_for("80", tmp_path)
    modules = {name.partition(".")[0] for name, _ in report["kernels"]}
    assert modules == {
        "adam",
        "convolution",
        "delta_rule",
        "drafting",
        "glu",
        "norm",
        "paged_attention",
        "rotary",
        "tree_attention",
        "vocabulary",
    }
    assert max(shared for _, shared in report["kernels"]) <= SHARED_MEMORY
    assert report["recompiled"] == 0
