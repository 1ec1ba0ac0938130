"""Imports torch and transformers once, and forks the model process of each test's run from there.

Those imports are most of a tiny run's time. A test about the process itself takes the `cold_start` fixture.
`start_etude` forks a whole command in the same way.
"""

import contextlib
import gc
import json
import os
import runpy
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from unittest import mock

ADDRESS = "ETUDE_TEST_FORK_SERVER"
COMMAND = b"c"  # any other request is a stand-in's, from `preloaded/sitecustomize.py`
COLD = ["env", "-u", ADDRESS]  # before a command, as the `cold_start` fixture for that command alone
NUMBER = struct.Struct("i")


@contextlib.contextmanager
def running():
    """Child processes inherit the server. CUDA does not survive a fork, so a GPU machine has none."""
    if shutil.which("nvidia-smi") or ADDRESS in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        with socket.create_server(address := f"{folder}/fork", family=socket.AF_UNIX) as listener:
            command = [sys.executable, "-P", __file__, str(listener.fileno())]
            server = subprocess.Popen(command, pass_fds=[listener.fileno()])
        os.environ[ADDRESS] = address
        paths = [str(Path(__file__).with_name("preloaded")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        try:
            yield
        finally:
            server.kill()
            server.wait()


def start_etude(arguments, stdout, stderr, cwd=None, env=None):
    """As `Popen` of `python -m etude`, whose output goes to files. It starts cold if there is no server."""
    arguments = list(map(str, arguments))
    if ADDRESS in os.environ:
        return ForkedCommand(arguments, stdout, stderr, str(cwd or Path.cwd()), dict(env or os.environ))
    command = [sys.executable, "-m", "etude", *arguments]
    return subprocess.Popen(command, stdout=stdout, stderr=stderr, cwd=cwd, env=env)


class ForkedCommand:
    """The part of `Popen` that tests use. `pid` is the command's own, so its children are below it."""

    def __init__(self, arguments, stdout, stderr, folder, environment):
        self.args, self.returncode = arguments, None
        self._server = socket.socket(socket.AF_UNIX)
        self._server.connect(os.environ[ADDRESS])
        socket.send_fds(self._server, [COMMAND], [stdout.fileno(), stderr.fileno()])
        self._server.sendall(json.dumps([folder, environment, arguments]).encode() + b"\n")
        self.pid = self._receive()

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._server], [], [], timeout)[0]:
            self.returncode = self._receive()
            self._server.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self):
        return NUMBER.unpack(self._server.recv(NUMBER.size, socket.MSG_WAITALL))[0]


def run_command(client, stdout, stderr, arguments):
    """Forks again, so that a parent is there to report how the command ended."""
    if pid := os.fork():
        client.sendall(NUMBER.pack(pid))
        client.sendall(NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        os._exit(0)
    client.close()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    del sys.modules["sklearn"]
    tempfile.tempdir = None
    sys.path.insert(0, str(Path.cwd()))
    sys.argv[1:] = arguments
    runpy.run_module("etude", run_name="__main__", alter_sys=True)
    sys.exit()


def run_model_process(client, channel, log, search_path):
    sys.path[:] = search_path
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv[:] = ["etude.runtime.model_process", str(channel)]
    threading.Thread(target=lambda: (client.recv(1), os._exit(1)), daemon=True).start()
    try:
        runpy.run_module("etude.runtime.model_process", run_name="__main__")
        client.send(b"0")
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def answer(client):
    """Never returns."""
    kind, descriptors, _, _ = socket.recv_fds(client, 1, 2)
    folder, environment, details = json.loads(client.makefile().readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    (run_command if kind == COMMAND else run_model_process)(client, *descriptors, details)


def preload():
    gc.disable()
    sys.modules["sklearn"] = None
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.fsdp  # noqa: F401
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import etude.cli.main
    import etude.model.lora
    import etude.runtime.model_process.server
    import etude.training.run

    etude.model.lora.import_peft()
    get_checkpoint_conversion_mapping("llama")  # the first call builds every model's
    gc.freeze()  # or a child's collections would copy every page
    gc.enable()


def serve(listener):
    preload()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            answer(client)
        client.close()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
