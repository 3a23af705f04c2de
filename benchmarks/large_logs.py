"""One-step rows with ten features, from shards: memory, agreement with memory, and a cluster.

`python benchmarks/large_logs.py --rows 50000000` needs 6 GB of temporary disk.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import opegym
from timing import report

FEATURES = [f"x{number}" for number in range(10)]
ROWS_A_SHARD, MOST_IN_MEMORY, MOST_ON_CLUSTER = 250_000, 2_000_000, 1_000_000
TRUTH = 1 + 0.8 / np.sqrt(2 * np.pi)
EVALUATE = """
import json, pathlib, re, sys, time, opegym
open_log, folder, propensity, workers = getattr(opegym, sys.argv[1]), *sys.argv[2:]
options = {"workers": int(workers)} if int(workers) and open_log is opegym.scan_log else {}
found = opegym.evaluate(open_log(folder), "advice", propensity=propensity, **options).to_dict()
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(json.dumps(found | {"seconds": time.process_time(), "gigabytes": int(peak) * 1024 / 1e9}))
"""


def write_shards(folder, rows):
    """Treatment helps where x0 > 0, as the advice says. The logger follows x1, which moves rewards."""
    folder.mkdir()
    for number, start in enumerate(range(0, rows, ROWS_A_SHARD)):
        rng, count = np.random.default_rng(number), min(ROWS_A_SHARD, rows - start)
        x = rng.normal(size=(count, len(FEATURES)))
        chance = 0.1 + 0.8 * expit(x[:, 1] - 0.5 * x[:, 2])
        action = (rng.random(count) < chance).astype(int)
        usual = 1 + 0.5 * x[:, 1] + 0.5 * np.sin(2 * x[:, 2]) + 0.3 * x[:, 3] * x[:, 4]
        table = pd.DataFrame(x, columns=FEATURES).assign(
            action=action,
            reward=usual + 0.8 * action * x[:, 0] + rng.normal(size=count),
            propensity=np.where(action, chance, 1 - chance),
            advice=(x[:, 0] > 0).astype(int),
        )
        opegym.read_log(table, observation=FEATURES).save(folder / f"{number:05}.parquet")


def first_shards(folder, rows):
    part = folder.with_name(f"first-{rows}")
    part.mkdir(exist_ok=True)
    for shard in sorted(folder.iterdir())[: rows // ROWS_A_SHARD]:
        os.link(shard, part / shard.name)
    return part


def in_new_process(opener, folder, propensity, workers):
    command = [sys.executable, "-c", EVALUATE, opener, folder, propensity, str(workers)]
    found = json.loads(subprocess.check_output(command))
    low, high = found["interval"] = found["interval"]["low"], found["interval"]["high"]
    print(
        f"    {opener}, {found['diagnostics']['steps']:,} rows, {propensity} propensities: "
        f"{found['value']:.5f} [{low:.5f}, {high:.5f}], {found['method']}, {found['verdict']}, "
        f"{found['seconds']:.0f} processor seconds, {found['gigabytes']:.2f} GB",
        flush=True,
    )
    return found


def memory_and_agreement(folder, rows, propensity, workers):
    found = in_new_process("scan_log", folder, propensity, workers)
    report(f"GB for {rows:,} rows, whole process", found["gigabytes"], 1.5, True)
    if rows > MOST_IN_MEMORY:
        folder = folder.with_name(f"first-{MOST_IN_MEMORY}")
        found = in_new_process("scan_log", folder, propensity, workers)
    whole = in_new_process("read_log", folder, propensity, workers)
    gap = abs(found["value"] - whole["value"]) / np.ptp(whole["interval"])
    report("Shards less memory / width of the interval in memory", gap, 0.2, True)


def on_a_cluster(folder):
    from distributed import Client, LocalCluster

    def evaluate(**options):
        found = opegym.evaluate(opegym.scan_log(folder), "advice", method="wdr", **options)
        return np.array([found.value, *found.interval])

    threads = evaluate()
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        Client(cluster) as client,
    ):
        gap = np.abs(evaluate(scheduler=cluster.scheduler_address) - threads).max()
        report("Dask less threads, in billionths", 1e9 * gap, 1, True)
        killed, done = [], threading.Event()
        killer = threading.Thread(target=kill_a_busy_worker, args=(client, killed, done))
        killer.start()
        try:
            gap = np.abs(evaluate(scheduler=cluster.scheduler_address) - threads).max()
        finally:
            done.set()
            killer.join()
        assert killed, "No worker was caught at work."
        report("The same, with a worker killed at work", 1e9 * gap, 1, True)


def kill_a_busy_worker(client, killed, done):
    """Kill one of the cluster's own workers while it holds a job."""
    processes = client.run(os.getpid)
    while not (killed or done.is_set()):
        if busy := [worker for worker, jobs in client.processing().items() if jobs]:
            os.kill(processes[busy[0]], signal.SIGKILL)
            killed.append(busy[0])
        time.sleep(0.01)


def main(rows=50_000_000, propensities=("recorded", "estimated"), workers=0):
    print(f"True value {TRUTH:.5f}", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        write_shards(folder := Path(temporary) / "all", rows)
        first_shards(folder, MOST_IN_MEMORY)
        for propensity in propensities:
            memory_and_agreement(folder, rows, propensity, workers)
        on_a_cluster(first_shards(folder, MOST_ON_CLUSTER))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--propensities", nargs="+", default=["recorded", "estimated"])
    parser.add_argument("--workers", type=int, default=0, help="threads, in place of the default")
    main(**vars(parser.parse_args()))
