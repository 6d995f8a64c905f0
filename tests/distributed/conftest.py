"""Real gloo processes on loopback. Starting them is the main cost, so tests share one set."""

import multiprocessing
import pickle
from multiprocessing.connection import wait
from pathlib import Path

import pytest

PATIENCE = 300  # seconds; a first run compiles the kernels
STRAGGLING = 60  # seconds after the first rank's reply


class Ranks:
    """Four processes that call the functions of on_ranks.py."""

    def __init__(self, serve, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["headwise.distributed", "numba", "hypothesis"])
        self.pipes, self.processes, self.hang = [], [], None
        for rank in range(4):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, folder, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def attempt(self, size, name, *arguments):
        """What each rank of a group of `size` returned or raised. A dead one gives EOFError."""
        assert not self.hang, self.hang
        pipes = self.pipes[-size:]  # the last, so that ranks in the group differ from global ones
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((size, name, arguments)))
        replies = {}
        while waiting := [pipe for pipe in pipes if pipe not in replies]:
            ready = wait(waiting, STRAGGLING if replies else PATIENCE)
            if not ready:
                self.hang = f"a rank hangs in {name}; the others gave {list(replies.values())}"
                pytest.fail(self.hang)
            replies |= {pipe: self._reply(pipe) for pipe in ready}
        return [replies[pipe] for pipe in pipes]

    def run(self, size, name, *arguments):
        replies = self.attempt(size, name, *arguments)
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
        return replies

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()

    def _reply(self, pipe):
        try:
            return pickle.loads(pipe.recv_bytes())
        except EOFError as death:
            return death


def _started(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        import on_ranks

        started = Ranks(on_ranks.serve, folder)
    yield started
    started.stop()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    yield from _started(tmp_path_factory.mktemp("ranks"))


@pytest.fixture
def disposable_ranks(tmp_path):
    yield from _started(tmp_path)
