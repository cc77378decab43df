"""However a call ends, no thread goes on with it."""

import os
import signal
import threading
import time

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


@pytest.mark.parametrize("is_at_work", [True, False])
def test_ctrl_c_while_a_thread_starts(is_at_work, monkeypatch):
    done, threads, may_run, has_begun = [], [], threading.Event(), threading.Event()

    class Interrupted(threading.Thread):
        def start(self):
            threads.append(self)
            super().start()
            if is_at_work:
                may_run.set()
                has_begun.wait(60)
            raise KeyboardInterrupt

        def run(self):
            may_run.wait(60)
            super().run()

    def work(task):
        has_begun.set()
        time.sleep(0.02)
        done.append(task)

    monkeypatch.setattr(threading, "Thread", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        share_out(range(100), 2, work)
    done_by_then = list(done)
    may_run.set()
    threads[0].join()
    assert done == done_by_then
    assert len(done) < 100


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
