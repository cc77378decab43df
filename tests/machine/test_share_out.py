"""However a call ends, no thread goes on with it."""

import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

from skshap_gpu._machine._resources import share_out


def is_caller():
    return threading.current_thread() is threading.main_thread()


def test_each_task_is_done_once():
    done = []
    share_out(range(1000), 6, done.append)
    assert sorted(done) == list(range(1000))


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_reaches_the_caller_and_drops_the_other_tasks(in_caller):
    begun, both_at_work = [], threading.Barrier(2, timeout=60)

    def work(task):
        begun.append(task)
        if task < 2:
            both_at_work.wait()
        if is_caller() == in_caller:
            raise ZeroDivisionError
        time.sleep(0.01)

    with pytest.raises(ZeroDivisionError):
        share_out(range(1000), 2, work)
    assert len(begun) < 1000


def threads_that_meet(count):
    """Returns the threads that shared out some tasks, each of which waited for all the others."""
    threads, all_at_work = set(), threading.Barrier(count, timeout=60)
    share_out(
        range(count), count, lambda _: (threads.add(threading.get_native_id()), all_at_work.wait())
    )
    return threads


def test_later_calls_take_the_same_threads():
    threads_that_meet(4)
    n_threads = psutil.Process().num_threads()
    for _ in range(200):
        threads_that_meet(4)
    assert psutil.Process().num_threads() <= n_threads


def test_calls_side_by_side_and_within_each_other():
    sizes = []
    share_out(range(12), 3, lambda _: sizes.append(len(threads_that_meet(3))))
    assert sizes == [3] * 12


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own():
    for _ in range(5):
        threads_that_meet(3)
        child = multiprocessing.get_context("fork").Process(target=threads_that_meet, args=(3,))
        child.start()
        child.join()
        assert child.exitcode == 0


@pytest.mark.skipif(os.name != "posix", reason="needs a signal that ends a wait")
@pytest.mark.usefixtures("_ctrl_c_raises")
def test_ctrl_c_while_the_caller_waits_for_the_last_task():
    done, both_at_work = [], threading.Barrier(2, timeout=60)

    def work(task):
        both_at_work.wait()
        if not is_caller():
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
            done.append(task)

    with pytest.raises(KeyboardInterrupt):
        share_out(range(2), 2, work)
    assert len(done) == 1
