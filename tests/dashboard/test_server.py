import json
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request

import pytest
from support.dashboards import served, write_run
from support.projects import etude


@pytest.fixture(scope="module")
def url(run_dir):
    with served(run_dir) as url:
        yield url


def get(url, route="", method="GET", headers=None, **query):
    request = urllib.request.Request(f"{url}{route}?{urllib.parse.urlencode(query)}", None, headers or {})
    request.method = method
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode(), response.headers


def test_the_image_route_serves_no_other_file(url, run_dir):
    for name in ("../run.json", str(run_dir / "run.json"), f"{'0' * 64}.svg"):
        assert get(url, "api/image", run=run_dir.name, name=name)[0] == 404


@pytest.mark.parametrize("route", ["", "api/runs"])
def test_only_this_machines_names_and_plain_addresses_are_answered(url, route):
    for host in ("localhost:8000", "LOCALHOST", "[::1]:8000", "127.0.0.1"):
        assert get(url, route, headers={"Host": host})[0] == 200
    for host in ("other.example", "127.0.0.1.other.example", "localhost.other.example:80"):
        assert get(url, route, headers={"Host": host})[0] == 403


def test_the_policy_allows_only_the_pages_own_script(url):
    policy = get(url)[2]["Content-Security-Policy"]
    assert re.match(r"default-src 'none'; script-src 'sha256-\S+'; ", policy)
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy


def test_it_takes_no_writes_and_serves_no_files(url):
    assert {get(url, "api/runs", method)[0] for method in ("POST", "PUT", "DELETE")} == {405}
    assert get(url, "run.json")[0] == get(url, "api/groups", run="..")[0] == 404


@pytest.mark.parametrize(("name", "value"), [("step", "-1"), ("step", "9" * 30), ("before", "nan")])
def test_a_bad_number_is_named(url, run_dir, name, value):
    status, text, _ = get(url, "api/groups", run=run_dir.name, **{name: value})
    assert status == 400
    assert text.startswith(f"The {name} must be a whole number")


def test_of_an_unchanged_run_only_the_state_is_sent_again(url):
    (run,) = json.loads(get(url, "api/runs")[1])
    (again,) = json.loads(get(url, "api/runs", known=run["version"])[1])
    assert again == {"name": run["name"], "state": run["state"]}


def test_a_damaged_database_is_named(tmp_path):
    path = write_run(tmp_path / "run")
    (path / "episodes.sqlite").write_text("not a database" * 100)
    with served(path) as url:
        assert "episodes.sqlite: file is not a database" in get(url, "api/groups", run="run")[1]


def test_the_command_serves_on_loopback_without_torch_until_ctrl_c(run_dir, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "etude", "ui", run_dir]
    with (
        (tmp_path / "imports").open("w") as imports,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=imports, text=True) as process,
    ):
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
            assert '"tokens":["L"' in get(url, "api/episode", run=run_dir.name, number=15)[1]
            process.send_signal(signal.SIGINT)
            process.wait(60)
        finally:
            process.kill()
    assert process.returncode == 130
    assert not re.search("torch|Traceback", (tmp_path / "imports").read_text())


def test_a_taken_port_is_named(run_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = etude("ui", run_dir, "--port", taken.getsockname()[1])
    assert result.returncode == 2
    assert "Give another --host or --port" in result.stderr
