"""A real Dask cluster of two worker processes on the loopback interface."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import distributed
import numpy as np
import pytest

import quantkit
from quantkit.errors import DataError, DeviceError, OptionError
from quantkit.parallel import cluster as cluster_module

LOOPBACK = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **LOOPBACK) as running:
        yield running


@pytest.fixture(scope="module")
def quantized(sample):
    return quantkit.quantize(sample.model, sample.calibration, effort="fast").model


def table(sample, data=None, **how):
    return quantkit.calibrate(sample.model, data or sample.calibration, method="mse", **how).to_json()


def metrics(sample, quantized, **how):
    options = {"labels": sample.labels, "samples": 128, "layer_samples": 2}
    result = quantkit.compare(sample.model, quantized, sample.evaluation, **options, **how)
    return replace(result, latency_ms=1, float_latency_ms=1).to_dict()


def test_the_command_writes_the_same_table(cluster, sample, cli, tmp_path):
    arguments = ("--data", sample.calibration, "--method", "mse", "-o", tmp_path / "table.json")
    assert cli("calibrate", sample.model, *arguments, "--scheduler", cluster.scheduler_address).code == 0
    assert (tmp_path / "table.json").read_text() == table(sample)


def test_samples_from_an_iterator_are_sent_to_the_workers(cluster, sample):
    assert table(sample, iter(np.load(sample.calibration)), scheduler=cluster.scheduler_address) == table(sample)


def test_a_bad_sample_on_a_worker_is_named(cluster, sample, tmp_path):
    for index in range(40):
        np.save(tmp_path / f"{index:02}.npy", np.full((1, 1, 8, 8), np.nan if index == 33 else 0, np.float32))
    with pytest.raises(DataError, match=r"33\.npy"):
        table(sample, tmp_path, scheduler=cluster.scheduler_address)


def test_data_that_the_workers_cannot_see(cluster, sample, tmp_path):
    np.save(tmp_path / "data.npy", np.load(sample.calibration))

    def take_away(stage, done, total):
        (tmp_path / "data.npy").unlink(missing_ok=True)

    with pytest.raises(DataError, match=r"On a worker.*data\.npy"):
        table(sample, tmp_path / "data.npy", scheduler=cluster.scheduler_address, progress=take_away)


class DieMidway(distributed.WorkerPlugin):
    """Ends the first worker that starts its third task, and leaves `marker` as proof."""

    def __init__(self, marker):
        self.marker, self.started = marker, 0

    def transition(self, key, start, finish, **details):
        self.started += finish == "executing"
        if self.started == 3 and not self.marker.exists():
            self.marker.touch(exist_ok=False)
            os._exit(1)


@pytest.mark.parametrize("command", ["calibrate", "compare"])
def test_a_worker_that_dies_midway_changes_nothing(command, cluster, sample, quantized, tmp_path):
    def run(**how):
        return table(sample, **how) if command == "calibrate" else metrics(sample, quantized, **how)

    with distributed.Client(cluster, set_as_default=False) as client:
        client.register_plugin(DieMidway(tmp_path / "died"), name="die")
    assert run(scheduler=cluster.scheduler_address) == run()
    assert (tmp_path / "died").exists()


def test_a_process_pool_gives_the_same_and_its_collapse_is_explained(sample, quantized):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert metrics(sample, quantized, executor=pool) == metrics(sample, quantized)
        pool.submit(os._exit, 1).exception()
        with pytest.raises(DeviceError, match="A worker died"):
            table(sample, executor=pool)


@pytest.mark.parametrize("kind", ["closed", "silent", "misspelt"])
def test_an_unreachable_scheduler(kind, sample, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "CONNECT_SECONDS", 0.3)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if kind == "silent":
            port.listen()
        address = f"{'tpc' if kind == 'misspelt' else 'tcp'}://127.0.0.1:{port.getsockname()[1]}"
        arguments = ("--data", sample.calibration, "-o", tmp_path / "table.json", "--scheduler", address)
        done = cli("calibrate", sample.model, *arguments)
    assert done.code == 1 and f"Cannot reach a Dask scheduler at {address}" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_scheduler_without_workers_is_not_waited_for_forever(sample, monkeypatch):
    monkeypatch.setattr(cluster_module, "NO_WORKER_SECONDS", 0.1)
    with distributed.LocalCluster(n_workers=0, **LOOPBACK) as empty, pytest.raises(DeviceError, match="no worker"):
        table(sample, scheduler=empty.scheduler_address)


def test_an_executor_that_is_none(sample):
    with pytest.raises(OptionError, match="must be a concurrent"):
        table(sample, executor=4)
