"""launch.py --slurm, against a real one-node cluster on loopback."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import assert_same_run, experiment, short, wait_for

import dqn_oni_minatar as dqn

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])),
    reason="needs Debian's munge, slurmctld, slurmd and slurm-client",
)

CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=1
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=debug Nodes=ALL Default=YES State=UP
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def preempt(job_id):
    """Requeue a job with no grace period, in which a fast machine would finish a short run."""
    number = slurm("squeue", "--noheader", "--format=%A", "--jobs", job_id)
    rows = [line.split() for line in slurm("scontrol", "listpids", f"{number}.0").splitlines()]
    (task,) = [pid for pid, _, _, local_id, _ in rows if local_id == "0"]
    slurm("scontrol", "requeue", job_id)
    os.kill(int(task), signal.SIGKILL)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for the socket
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            ports = a.getsockname()[1], b.getsockname()[1]
        host = socket.gethostname().split(".")[0]
        conf = CONF.format(host=host, ports=ports, user=getpass.getuser(), folder=folder)
        (folder / "slurm.conf").write_text(conf)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "SLURM_CONF", f"{folder}/slurm.conf"
        )

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
            return daemon

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munged = start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_for((folder / "munge.sock").exists, munged)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        stack.callback(slurm, "scancel", "--signal=KILL", "--full", "--me")
        deadline = time.monotonic() + 60
        while slurm("sinfo", "--noheader", "--format=%t") != "idle":
            assert time.monotonic() < deadline, "the node did not come up"
            time.sleep(0.2)
        yield


def test_a_preempted_and_a_timed_out_job_end_as_if_never_stopped():
    """Both are held in mid-run, so that neither can finish before it is requeued."""
    runs = Path("my 'runs' $x")
    words = ["--slurm", "--games", "asterix", "--seeds", 1, "--runs", runs, "--drop-checkpoints"]
    words += ["--partition", "debug", "--cpus", 1, "--minutes", 5, "--total-timesteps", 5000]
    first = experiment("minatar", *words)
    ids = {}
    deadline = time.monotonic() + 200
    while len(ids) < 2:
        assert first.poll() is None, first.communicate()[0]
        assert time.monotonic() < deadline, slurm("scontrol", "show", "job")
        for folder in {path.parent for path in runs.glob("*/checkpoint.pt")} - set(ids):
            ids[folder] = (folder / "slurm-job").read_text()
            slurm("scancel", "--signal=STOP", ids[folder])
        time.sleep(0.01)
    assert not list(runs.glob("*/model.pt"))

    # Ctrl-C leaves the jobs be, and the same command finds them again.
    first.send_signal(signal.SIGINT)
    assert "Submitted 2 to Slurm" in first.communicate()[0]
    second = experiment("minatar", *words)
    assert any("Submitted 0 to Slurm, where 2 were already" in line for line in second.stdout)

    preempted, timed_out = ids.values()
    preempt(preempted)
    slurm("scancel", "--signal=USR2", timed_out)  # what Slurm sends before the time limit
    slurm("scancel", "--signal=CONT", timed_out)
    never_stopped = {
        name: dqn.train(short(name, oni=name != "plain", total_timesteps=5000))
        for name in ("plain", "oni-2_T1")
    }
    output = second.communicate(timeout=300)[0]
    assert second.returncode == 0, output
    for folder, job_id in ids.items():
        assert_same_run(folder, never_stopped[folder.name.split("__")[1]])
        log = (runs / "slurm" / f"{job_id}_0_log.out").read_text()
        assert log.count(" to 5,000, logged in") == 2 and log.count("Steps 0 to") == 1, log
        assert not (folder / "checkpoint.pt").exists()


def test_a_refusal_and_a_failed_job_are_reported():
    words = ["control", "--slurm", "--games", "asterix", "--seeds", 1]
    refused = experiment(*words, "--partition", "nowhere")
    failing = experiment(*words, "--gamma", 2)
    output = refused.communicate(timeout=200)[0]
    assert refused.returncode == 1 and "Invalid partition" in output and "Traceback" not in output
    output = failing.communicate(timeout=200)[0]
    assert failing.returncode == 1 and "1 of 1 runs failed" in output
    assert "--gamma takes" in Path(output.split(": see ")[1].strip()).read_text()
