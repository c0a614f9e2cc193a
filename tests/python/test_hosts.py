"""Four ranks on two simulated hosts: network namespaces connected by a veth pair."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid

import pytest

from support.processes import get_python_environment

TIMEOUT_SECONDS = 4
LINK = "link0"
ADDRESSES = "192.0.2.1", "192.0.2.2"  # They exist only inside the namespaces.


def run_ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def namespaces():
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs root, ip (iproute2) and unshare")
    names = [f"shardline-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                run_ip("netns", "add", name)
                stack.callback(run_ip, "netns", "delete", name)  # Also deletes the veth pair.
            peer = "peer", "name", LINK, "netns", names[1]
            run_ip("-n", names[0], "link", "add", "name", LINK, "type", "veth", *peer)
            run_ip("netns", "exec", names[0], "unshare", "--uts", "true")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot create network namespaces here: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run_ip("-n", name, "address", "add", f"{address}/30", "dev", LINK)
            for device in ("lo", LINK):
                run_ip("-n", name, "link", "set", "dev", device, "up")
        yield names


@contextlib.contextmanager
def start_host(index, namespace, directory):
    namespace_prefix = "ip", "netns", "exec", namespace, "unshare", "--uts"
    script = (
        sys.executable,
        "-m",
        "support.host_worker",
        str(index),
        directory,
        f"{TIMEOUT_SECONDS}s",
    )
    network = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": LINK}
    with subprocess.Popen(
        [*namespace_prefix, *script],
        env={**get_python_environment(), **network},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def read_status_lines(hosts, lines_per_host):
    lines = [process.stdout.readline() for process in hosts for _ in range(lines_per_host)]
    assert all(lines), "A host exited early; see its output."
    return list(map(json.loads, lines))


@pytest.mark.launcher
def test_two_hosts_train_and_all_ranks_fail_when_link_goes_down(namespaces, tmp_path):
    with (
        start_host(0, namespaces[0], tmp_path) as first,
        start_host(1, namespaces[1], tmp_path) as second,
    ):
        hosts = first, second
        read_status_lines(hosts, 1)
        for process in hosts:
            print(file=process.stdin, flush=True)
        trained = {line["rank"]: line.get("host") for line in read_status_lines(hosts, 2)}
        assert trained == {0: "host-0", 1: "host-0", 2: "host-1", 3: "host-1"}

        run_ip("-n", namespaces[1], "link", "set", "dev", LINK, "down")
        link_down_time = time.monotonic()
        failures = read_status_lines(hosts, 2)
        assert {line["rank"]: line["error"] for line in failures} == dict.fromkeys(
            trained, "CommError"
        )
        # Less than two timeouts: no rank may begin a second wait.
        assert all(0 < line["at"] - link_down_time < 1.75 * TIMEOUT_SECONDS for line in failures)
        assert [process.wait(30) for process in hosts] == [0, 0]
