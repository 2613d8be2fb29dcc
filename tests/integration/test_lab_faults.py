"""Four machines, each a network namespace that sees only its own bundle, under injected faults."""

import csv
import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from lab_helpers import (
    ENVIRONMENT,
    FEDSLIM,
    SMALL,
    TONES,
    format_set_options,
    needs_nginx,
    needs_root,
    read_weights,
    slow,
    wait_until,
    write_recordings,
)

import fedslim
from fedslim_app.lab.bundles import create_lab
from strategies.gossip.strategy import draw_participants

pytestmark = [pytest.mark.slow, slow, needs_root, needs_nginx]

SITES = ["site-a", "site-b", "site-c"]
LOOSE = {"loose": 2300}
SUBNET = "10.77.0"  # exists only on this test's own bridge
HEARTBEAT_TIMEOUT_SECONDS = 70
# Mounts a machine's own disk ($1) at $2, and hides all the disks ($3).
MOUNT_SINGLE_BUNDLE = 'mount --bind "$1" "$2" && mount -t tmpfs hidden "$3" && shift 3 && exec "$@"'


class Network:
    """A namespace, alive until this process closes the pipe or dies."""

    def __init__(self):
        self.holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        path = Path(f"/proc/{self.holder.pid}/ns/net")
        wait_until(lambda: path.readlink() != Path("/proc/self/ns/net").readlink())
        self.enter = ["nsenter", f"--net={path}"]

    def run_ip(self, *commands):
        for command in commands:
            subprocess.run([*self.enter, "ip", *command.split()], check=True)


class Machine(Network):
    def __init__(self, name, number, switch, bundle, directory):
        super().__init__()
        self.name, self.switch, self.bundle, self.directory = name, switch, bundle, directory
        self.log, self.disk, self.processes = directory / f"{name}.log", directory / "disk", []
        switch.run_ip(
            f"link add {name} type veth peer eth0 netns {self.holder.pid}", f"link set {name} master hub up"
        )
        self.run_ip(f"address add {SUBNET}.{number}/24 dev eth0", "link set eth0 up", "link set lo up")

    def start(self, *command, **options):
        private = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", MOUNT_SINGLE_BUNDLE, "sh"]
        environment = ENVIRONMENT | {"FEDSLIM_CACHE": str(self.disk / "cache")}
        full_command = [*self.enter, *private, self.bundle, self.disk, self.directory / "lab", *command]
        self.processes.append(subprocess.Popen(full_command, env=environment, text=True, **options))
        return self.processes[-1]

    def start_bundle(self):
        with self.log.open("ab") as log:
            self.service = self.start(self.disk / "start.sh", stdout=log, stderr=log)

    def kill_bundle(self):
        self.service.kill()  # the kernel then kills everything in its process namespace
        self.service.wait()

    def list_client_apps(self):
        pids = {process.pid for process in psutil.Process(self.service.pid).children(recursive=True)}
        executors = {  # `process_iter` passes over a process that ends meanwhile
            process.pid: process
            for process in psutil.process_iter(["cmdline", "ppid", "cpu_times"])
            if process.pid in pids
            and (process.info["cmdline"] or [])[2:4] == ["-m", "fedslim_app.lab.superexec"]
        }
        return [process for process in executors.values() if process.info["ppid"] in executors]

    def count_in_log(self, text):
        return self.log.read_text().count(text)

    def wait_for_message(self, number):
        wait_until(lambda: self.count_in_log("Received successfully") >= number, 400)


@pytest.fixture
def machines(tmp_path):
    server = create_lab(tmp_path / "lab", f"{SUBNET}.1", SITES)
    bundles = {"server": server.path} | {site: tmp_path / "lab" / "sites" / site for site in SITES}
    for seed, site in enumerate(SITES):
        shutil.copytree(
            write_recordings(tmp_path / "lab" / "pooled" / site, seed),
            bundles[site] / "data",
            dirs_exist_ok=True,
        )
    (tmp_path / "disk").mkdir()
    switch, machines = Network(), {}
    try:
        switch.run_ip("link add hub up type bridge")
        for number, (name, bundle) in enumerate(bundles.items(), 1):
            machines[name] = Machine(name, number, switch, bundle, tmp_path)
            machines[name].start_bundle()
        wait_until(lambda: machines["server"].count_in_log("Serving"))
        yield machines
    finally:
        for process in [process for machine in machines.values() for process in machine.processes]:
            process.kill()
            process.wait()
        for network in (*machines.values(), switch):
            network.holder.communicate()


def submit_run(server, out, *options):
    command = [FEDSLIM, "run", "--lab", server.disk, "--out", out, *options]
    return server.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def wait_for_exit(launcher):
    output = launcher.communicate(timeout=600)[0]
    print(output)
    return launcher.returncode, output


def test_model_survives_reboot_partition_and_server_crash(machines, tmp_path, run):
    server, rebooted, partitioned, out = (
        machines["server"],
        machines["site-a"],
        machines["site-b"],
        tmp_path / "out",
    )
    for name, machine in machines.items():
        listing = machine.start("find", tmp_path, "-name", "*.wav", stdout=subprocess.PIPE).communicate()[0]
        assert len(listing.splitlines()) == (0 if name == "server" else 2)
    settings = {**SMALL, "strategy": "fedbn", "rounds": 4}  # part of this model lives only at the sites
    launcher = submit_run(server, out, *format_set_options(settings))

    rebooted.wait_for_message(3)  # the handshake, round 1, round 2
    rebooted.kill_bundle()
    rebooted.start_bundle()

    partitioned.wait_for_message(4)  # round 3
    partitioned.switch.run_ip(f"link set {partitioned.name} down")
    time.sleep(HEARTBEAT_TIMEOUT_SECONDS)
    partitioned.switch.run_ip(f"link set {partitioned.name} up")

    rebooted.wait_for_message(6)  # round 2 again, round 3, round 4
    server.kill_bundle()
    status, output = wait_for_exit(launcher)
    assert status != 0
    assert "site-a failed: its connection was lost" in output
    assert "site-b failed: its connection was lost" in output
    assert f"--resume --out {out}" in output

    server.start_bundle()
    wait_until(lambda: server.count_in_log("Serving") == 2)
    assert wait_for_exit(submit_run(server, out, "--resume"))[0] == 0
    result = json.loads((out / "result.json").read_text())
    simulated = run(**settings, data=str(tmp_path / "lab" / "pooled"))
    assert result["resumed_from_round"] == 3
    assert read_weights(out) == read_weights(simulated["folder"])
    assert result["sites"] == simulated["sites"]  # validated with the layers that each site kept


def test_gossip_replaces_crashed_centre(machines, tmp_path):
    centre, successor, _ = draw_participants(SITES, 1, seed=0, server_round=1)
    out = tmp_path / "out"
    launcher = submit_run(
        machines["server"], out, *format_set_options({**SMALL, "strategy": "gossip", "rounds": 1})
    )
    machines[centre].wait_for_message(4)  # the handshake, its key, its own training, the envelopes
    machines[centre].kill_bundle()
    status, output = wait_for_exit(launcher)
    assert status == 0
    assert centre in output
    assert f",{successor}," in (out / "history.csv").read_text()


def run_lab_command(server, *arguments):
    status, output = wait_for_exit(server.start(FEDSLIM, "lab", *arguments, stdout=subprocess.PIPE))
    assert status == 0
    return output


def list_connected_sites(server):
    statuses = json.loads(run_lab_command(server, "status", server.disk, "--format", "json"))
    return [site["site"] for site in statuses if site["connected"]]


def read_site_counts(out):
    with (out / "history.csv").open() as file:
        return [int(row["sites"]) for row in csv.DictReader(file)]


def add_site_with_new_fault(machines, directory):
    server, pooled = machines["server"], directory / "lab" / "pooled"
    run_lab_command(server, "add-site", server.disk, "site-d")
    bundle = (server.bundle / "sites" / "site-d").rename(directory / "lab" / "sites" / "site-d")
    shutil.copytree(
        write_recordings(pooled / "site-d", 3, TONES | LOOSE), bundle / "data", dirs_exist_ok=True
    )
    machines["site-d"] = Machine("site-d", 5, server.switch, bundle, directory)
    machines["site-d"].start_bundle()


def test_from_run_adds_new_fault_with_one_message(machines, tmp_path):
    server, first, grown, dropped = machines["server"], *(tmp_path / name for name in "abc")
    assert wait_for_exit(submit_run(server, first, "--set=report=false"))[0] == 0
    machines["site-b"].kill_bundle()
    wait_until(lambda: "site-b" not in list_connected_sites(server), 2 * HEARTBEAT_TIMEOUT_SECONDS)
    add_site_with_new_fault(machines, tmp_path)

    status, output = wait_for_exit(submit_run(server, grown, "--from", first))
    changes = json.loads((grown / "result.json").read_text())["changes"]
    assert status == 0 and "loose" in output
    assert (changes["added"], changes["away"]) == (["site-d"], ["site-b"])
    assert machines["site-d"].count_in_log("Received successfully") == 1
    fresh = fedslim.run(
        data=tmp_path / "lab" / "pooled", engine="inprocess", out=tmp_path / "d", report=False
    )
    assert read_weights(grown) == read_weights(fresh.folder)
    recording_path = write_recordings(tmp_path / "later", 9, LOOSE) / "loose" / "take.wav"
    for directory, label in ((first, "unknown"), (grown, "loose")):
        predict = [FEDSLIM, "predict", directory / "model.onnx", recording_path, "--format", "json"]
        [answer] = json.loads(machines["site-a"].start(*predict, stdout=subprocess.PIPE).communicate()[0])
        assert answer["label"] == label

    assert wait_for_exit(submit_run(server, dropped, "--from", grown, "--set=drop-sites=site-d"))[0] == 0
    assert read_weights(dropped) == read_weights(first)
    assert machines["site-d"].count_in_log("Received successfully") == 1 == server.count_in_log("Serving")


def test_add_site_and_revoke_leave_running_run_intact(machines, tmp_path, run):
    server, pooled = machines["server"], tmp_path / "lab" / "pooled"
    settings = {**SMALL, "strategy": "fedavg", "rounds": 4}
    simulated = run(**settings, data=str(pooled))
    launcher = submit_run(server, tmp_path / "first", *format_set_options(settings))
    machines["site-a"].wait_for_message(1)

    add_site_with_new_fault(machines, tmp_path)
    assert launcher.poll() is None
    assert wait_for_exit(launcher)[0] == 0
    assert read_weights(tmp_path / "first") == read_weights(simulated["folder"])

    wait_until(lambda: list_connected_sites(server) == [*SITES, "site-d"])
    assert wait_for_exit(submit_run(server, tmp_path / "second", *format_set_options(settings)))[0] == 0
    assert "loose" in json.loads((tmp_path / "second" / "result.json").read_text())["recall"]
    assert read_weights(tmp_path / "second") == read_weights(run(**settings, data=str(pooled))["folder"])

    revoked, received = machines["site-b"], machines["site-b"].count_in_log("Received successfully")
    launcher = submit_run(
        server, tmp_path / "third", *format_set_options(settings | {"rounds": 8, "min-sites": 3})
    )
    revoked.wait_for_message(received + 3)
    run_lab_command(server, "revoke", server.disk, "site-b")
    assert list_connected_sites(server) == ["site-a", "site-c", "site-d"]
    assert wait_for_exit(launcher)[0] == 0
    assert read_site_counts(tmp_path / "third")[::7] == [4, 3]
    wait_until(lambda: revoked.count_in_log("Failed to initialize the connection"))
    assert server.count_in_log("Serving") == 1


# After a minute Flower gives up on a ClientApp that sends no heartbeat, but leaves its process.
@pytest.mark.parametrize("deadline", [25, 80])
def test_site_recovers_from_hung_clientapp(machines, tmp_path, run, deadline):
    site, out = machines["site-a"], tmp_path / "out"
    settings = {**SMALL, "strategy": "fedavg", "rounds": 2, "local-epochs": 100}
    launcher = submit_run(
        machines["server"], out, *format_set_options(settings | {"deadline": deadline, "retries": 1})
    )
    site.wait_for_message(3)  # the handshake, round 1, round 2
    wait_until(lambda: any(sum(app.info["cpu_times"][:2]) > 0.5 for app in site.list_client_apps()))
    hung = max(site.list_client_apps(), key=psutil.Process.create_time)
    hung.send_signal(signal.SIGSTOP)
    status, output = wait_for_exit(launcher)
    assert status == 0
    assert "site-a" in output
    wait_until(lambda: not hung.is_running(), deadline)
    assert read_weights(out) == read_weights(run(**settings, data=str(tmp_path / "lab" / "pooled"))["folder"])
    next_run = format_set_options({**SMALL, "strategy": "fedavg", "rounds": 1, "retries": 0})
    assert wait_for_exit(submit_run(machines["server"], tmp_path / "next", *next_run))[0] == 0
    assert site.count_in_log("SuperNode ID") == 1
