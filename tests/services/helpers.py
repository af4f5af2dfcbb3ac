import contextlib
import queue
import threading

import pipestats as ps
from tests.conftest import eventually


@contextlib.contextmanager
def consumer(agg, clock, seconds=0.01, **options):
    """A thread that handles messages. Gives its queue, and what waits until it has caught up."""
    inbox = queue.Queue()
    handle = ps.stage(lambda message: clock.sleep(seconds) or message, "handle", aggregator=agg)
    options = {"backlog": inbox.qsize} | options

    def work():
        for message in ps.watch(iter(inbox.get, None), "recv", aggregator=agg, **options):
            handle(message)
            inbox.task_done()

    def settle():
        inbox.join()
        eventually(lambda: inbox.not_empty._waiters)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        settle()
        yield inbox, settle
    finally:
        inbox.put(None)
        thread.join()
