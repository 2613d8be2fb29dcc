"""Every command, with an empty home and none of the libraries' switches, on a network of loopback alone."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
from lab_helpers import TONES, needs_nginx, needs_root, slow, write_recordings

pytestmark = [
    pytest.mark.slow,
    slow,
    needs_root,
    needs_nginx,
    pytest.mark.skipif(not shutil.which("strace"), reason="needs strace"),
]

FIRST = "fedslim run --data data --engine inprocess --out first"
SCRIPTS = {
    "models": f"""
        fedslim --help
        fedslim list
        fedslim data check data
        fedslim data check data/north --uploads
        {FIRST}
        fedslim predict first/model.onnx data/north/worn --explain explained
        fedslim export first/model.onnx --rpm 1500 --out machine.onnx
        fedslim monitor first/model.onnx data/north/worn --out watched
        python -c 'import fedslim; print(fedslim.load("first").diagnose("data/north/worn/take.wav").label)'
    """,
    "ray": """
        fedslim run --data data --out first --set report=false
        fedslim run --from first --data more --out second --set report=false
    """,
    "comparisons": """
        fedslim compare --data data --strategies fedavg --rounds 1 --seeds 1 --clients 3 --out compared
    """,
    "labs": """
        fedslim lab rehearse --data data --out rehearsed --set report=false
        fedslim lab init lab --server 127.0.0.1 --sites north,south
        lab/server/start.sh &
        cp -r data/north/* lab/sites/north/data
        lab/sites/north/start.sh &
        until fedslim lab status lab | grep connected; do sleep 1; done
        fedslim lab add-site lab east
        fedslim lab revoke lab south
        fedslim run --lab lab --from rehearsed --set lab-sites=north --set report=false --out grown
        kill $(jobs -p)
        wait
    """,
}


def trace_destinations(script, directory):
    """Runs `script` in an empty network namespace. Returns its non-loopback and DNS destinations."""
    (home := directory / "home").mkdir()
    environment = {
        "HOME": str(home),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-s",
        "0",
    ]
    shell = ["bash", "-ec", f"ip link set lo up\n{script}"]
    subprocess.run([*unshare, *strace, "-o", "trace", *shell], cwd=directory, env=environment, check=True)
    destinations = re.findall(r'sin6?_port=htons\((\d+)\)[^"}]*"([^"]+)"', (directory / "trace").read_text())
    return {
        (host, int(port))
        for port, host in destinations
        if port == "53" or not ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    }


def test_trace_destinations_detects_dns_connection(tmp_path):
    attempt = "python -c \"import socket; socket.socket().connect_ex(('127.0.0.1', 53))\""
    assert trace_destinations(attempt, tmp_path) == {("127.0.0.1", 53)}


@pytest.mark.parametrize("commands", SCRIPTS)
def test_commands_make_no_outbound_connection_and_queue_no_telemetry(tmp_path, commands):
    for seed, site in enumerate(["data/north", "data/south", "more/east"]):
        write_recordings(tmp_path / site, seed, TONES, seconds=3)
    assert trace_destinations(SCRIPTS[commands], tmp_path) == set()
    files = [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert not [path for path in files if not re.search("font(list|config)", str(path))]
