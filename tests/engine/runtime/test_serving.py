"""The engine as a long-lived service: interrupts, forks, shutdown and many input shapes."""

import gc
import itertools
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from quantkit import Engine
from quantkit.engine import engine as engine_module
from quantkit.engine.kernels import threads
from quantkit.engine.runtime import plan_cache
from tests.engine.models import residual_block
from tests.graph.support import parse, random_feed, runtime

MODEL = residual_block()
SESSION = runtime(MODEL)


def feed_of(seed=0, batch=1, height=6):
    return random_feed(MODEL, seed, N=batch, H=height, W=5)


def interrupted(call, moment):
    """Raises KeyboardInterrupt at the call's `moment`th entry to or return from a function. False if it had fewer."""
    events = itertools.count()

    def interrupt(*_):
        if next(events) == moment:
            raise KeyboardInterrupt

    # Python ignores an interrupt in a finalizer, with a warning.
    gc.disable()
    try:
        sys.setprofile(interrupt)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    finally:
        gc.enable()
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("batch", "planned"), [(1, True), (4, True), (1, False)])
def test_an_interrupt_at_any_moment_leaves_the_engine_right(batch, planned):
    engine, other = Engine(MODEL, 2, "onnx"), feed_of(1, batch, 400)
    expected = SESSION.run(None, other)
    for moment in itertools.count():
        np.testing.assert_array_equal(engine.run(None, other), expected)
        feed = feed_of(0, batch, 400 if planned else 5 + moment)
        if not interrupted(lambda feed=feed: engine.run(None, feed), moment) and moment > 50:
            break
        if not planned and moment == 70:
            np.testing.assert_array_equal(engine.run(None, feed), SESSION.run(None, feed))
            break


def test_a_helpers_error_reaches_the_caller():
    with ThreadPoolExecutor(1) as pool:
        caller, helped = pool.submit(threads._thread.get_ident).result(), threads.SimpleQueue()

        def work():
            if threads._thread.get_ident() == caller:
                return helped.get()
            helped.put(None)
            raise MemoryError

        with pytest.raises(MemoryError):
            pool.submit(threads.share, work, 2).result()


def test_a_run_needs_no_helper(monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    monkeypatch.setattr(threads, "_start", lambda job: False)
    for feed in (feed_of(0, 1, 400), feed_of(0, 4, 400)):
        np.testing.assert_array_equal(Engine(MODEL, 2, "onnx").run(None, feed), SESSION.run(None, feed))
    assert threads._pool.jobs.empty()


def test_only_work_that_is_worth_it_wakes_a_helper(monkeypatch):
    monkeypatch.undo()
    engine, offered = Engine(MODEL, 2), []
    monkeypatch.setattr("quantkit.engine.kernels.program.offer", offered.append)
    for height, jobs in ((100, 0), (8000, 1)):
        engine.run(None, feed_of(height=height))
        assert len(offered) == jobs


SERVER = """
import os, sys, threading, weakref
import numpy as np
import quantkit
from quantkit.engine.runtime import stages

stages.CYCLES_A_THREAD = 1
engine = quantkit.Engine(sys.argv[1], 2)
x = np.random.default_rng(0).standard_normal((4, 3, 400, 5), "f")
(expected,) = engine.run(None, {"x": x})
floating = quantkit.Engine(sys.argv[2], 2)
floating.run(None, {"x": x})
right = lambda count: np.array_equal(engine.run(None, {"x": x[:count]})[0], expected[:count])

def serve_forked():
    requests = []
    for _ in range(100):
        request = x.copy()
        assert np.array_equal(engine.run(None, {"x": request})[0], expected)
        requests.append(weakref.ref(request))
    assert sum(request() is not None for request in requests) < 50
    assert right(2) and right(1) and floating.run(None, {"x": x})
    print("forked", flush=True)

def serve_late():
    threading.main_thread().join()
    assert right(4) and right(3) and right(1)
    print("late")

if hasattr(os, "fork"):
    # Another thread is planning at the moment of the fork.
    threading.Thread(target=engine.run, args=(None, {"x": x[:, :, :300]})).start()
    if not os.fork():
        serve_forked()
        sys.exit()
    os.wait()
threading.Thread(target=serve_late).start()
"""


def test_a_forked_worker_and_a_thread_that_outlives_the_main_one(tmp_path):
    files = tmp_path / "int8.onnx", tmp_path / "float.onnx"
    onnx.save(MODEL, files[0])
    onnx.save(parse("(float[N, 3, H, W] x) => (float[] y) { y = Conv(x, w) }", w=(8, 3, 3, 3)), files[1])
    done = subprocess.run([sys.executable, "-c", SERVER, *files], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, [b"forked", b"late"][sys.platform == "win32" :]), done.stderr


@pytest.fixture
def plans_made(monkeypatch):
    made, make = [], engine_module.make_runner
    monkeypatch.setattr(engine_module, "make_runner", lambda *given: made.append(None) or make(*given))
    return made


def test_many_shapes_are_planned_once_and_counted_at_their_real_size(plans_made):
    engine, feeds = Engine(MODEL, 1), [feed_of(height=height) for height in range(45, 4, -1)]
    for feed in feeds[:-5]:
        engine.run(None, feed)
    counted = engine._plans.nbytes
    tracemalloc.start()
    for feed in feeds[::-1]:
        engine.run(None, feed)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(plans_made) == len(feeds)
    assert 0.4 < held / (engine._plans.nbytes - counted) < 2.5


def test_a_cycle_just_over_the_budget_still_finds_most_plans(monkeypatch):
    monkeypatch.setattr(plan_cache, "BUDGET_BYTES", 100)
    cache, misses = plan_cache.PlanCache(), 0
    for key in [*range(105)] * 20:
        if cache.get(key) is None:
            cache.add(key, "plan", 1)
            misses += 1
        assert cache.nbytes <= 100
    assert misses < 0.2 * 105 * 20


def test_threads_share_an_engine_while_its_plans_come_and_go(monkeypatch, plans_made):
    monkeypatch.setattr(plan_cache, "BUDGET_BYTES", 1)
    engine, feeds = Engine(MODEL, 2, "onnx"), [feed_of(seed, 1 + seed % 2, 4 + seed % 3) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: engine.run(None, feed), feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, SESSION.run(None, feed))
    assert len(plans_made) > 6
