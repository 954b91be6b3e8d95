"""launch.py --slurm, against a real one-node cluster on loopback."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import PROCESS, ROOT, assert_same_run, experiment, load, short, short_flags, wait_for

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
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
GresTypes=gpu,lscratch
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=1
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=32000 Gres=gpu:1,lscratch:100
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
        gres = "Name=gpu File=/dev/null\nName=lscratch Count=100 Flags=CountOnly\n"  # no real GPU
        (folder / "gres.conf").write_text(gres)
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
        assert log.count("logged in") == 2 and log.count("the beginning") == 1, log
        assert not (folder / "checkpoint.pt").exists()


def test_a_refusal_and_a_failed_job_are_reported():
    words = ["control", "--slurm", "--games", "asterix", "--seeds", 1]
    refused = experiment(*words, "--partition", "nowhere")
    failing = experiment(*words, "--device", "tpu")
    output = refused.communicate(timeout=200)[0]
    assert refused.returncode == 1 and "Invalid partition" in output and "Traceback" not in output
    output = failing.communicate(timeout=200)[0]
    assert failing.returncode == 1 and "1 of 1 runs failed" in output
    assert "--device 'tpu'" in Path(output.split(": see ")[1].strip()).read_text()


def submitted(*words):
    """The first launch's job, which waits in the queue; that launch has been stopped."""
    process = experiment(*words)
    assert any("Submitted 1" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    process.communicate()
    [record] = Path().glob("runs/*/slurm-job")
    return record.read_text()


ONE = ["--slurm", "--games", "asterix", "--seeds", 1]


@pytest.mark.parametrize(
    "options, wanted",
    [
        (
            ["gres=lscratch:50", "mem-per-cpu=4G"],
            ["gres:gpu:1", "lscratch:50", "MinMemoryCPU=4G", "CPUs/Task=2"],
        ),
        (
            ["gres-flags=enforce-binding", "cpus-per-task=1", "time=7"],
            ["gres:gpu:1", "CPUs/Task=1", "TimeLimit=00:07"],
        ),
    ],
)
def test_slurm_gets_the_users_options_with_the_gpu(options, wanted):
    job_id = submitted("control", *ONE, "--gpus", 1, "--sbatch", "hold", *options)
    shown = slurm("scontrol", "show", "job", job_id)
    slurm("scancel", job_id)
    assert [x for x in wanted if x not in shown] == [], shown


def test_a_longer_launch_extends_a_shorter_job_that_was_queued():
    job_id = submitted("control", *ONE, "--total-timesteps", 300, "--sbatch", "hold")
    longer = experiment("control", *ONE)
    assert any("Submitted 0" in line for line in longer.stdout)
    slurm("scontrol", "release", job_id)
    output = longer.communicate(timeout=200)[0]
    assert longer.returncode == 0 and "Submitted 1" in output and "Failed" not in output
    assert load(*Path().glob("runs/*/model.pt"))["step"] == 1230


def test_a_job_that_waits_in_the_queue_keeps_its_code_and_stops_a_launch_of_other_code(reference):
    shutil.copy(dqn.__file__, "mine.py")
    job_id = submitted("mine.py", *ONE, "--sbatch", "hold")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("mse_loss(q", "l1_loss(q"))
    second = experiment("mine.py", *ONE)
    assert "other code" in second.communicate(timeout=200)[0] and second.returncode == 1
    slurm("scontrol", "release", job_id)
    while job_id in slurm("squeue", "--array", "--format=%i"):
        time.sleep(0.5)
    assert_same_run(*Path().glob("runs/mine__*"), reference)


def test_ctrl_c_during_submission_leaves_the_job_on_record(monkeypatch):
    Path("sbatch").write_text(f'#!/bin/bash\n{shutil.which("sbatch")} "$@"\ntouch sent\nsleep 2\n')
    Path("sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    process = experiment("control", *ONE, "--sbatch", "hold", start_new_session=True)
    wait_for(Path("sent").exists, process)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate()[0] and process.returncode == 130
    [record] = Path().glob("runs/*/slurm-job")
    assert record.read_text() in slurm("squeue", "--array", "--format=%i")
    slurm("scancel", record.read_text())


def test_a_launch_from_inside_an_allocation():
    shutil.copy(dqn.__file__, "mine.py")
    inside = ["srun", "--ntasks=1", "--mem-per-cpu=1G", "--cpu-bind=cores"]
    command = [
        *inside,
        sys.executable,
        ROOT / "experiments/launch.py",
        "mine.py",
        *short_flags(dqn),
    ]
    done = subprocess.run(list(map(str, [*command, *ONE, "--cpus", 1])), **PROCESS, timeout=200)
    assert done.returncode == 0, done.stdout
    assert load(*Path().glob("runs/mine__*/model.pt"))["step"] == 1230
