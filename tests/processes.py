"""Real child processes, forked from one server that has already imported the package."""

import multiprocessing
import os
import pickle
import signal
import tempfile
from pathlib import Path

import conftest  # noqa: F401  (so that a child has the same seeds)
from torch import distributed

from occamgp.policy import Policy
from occamgp.runtime.checkpoint import Checkpoint

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["occamgp.estimators.loading", "occamgp.cli.fit", "pytest"])


def _child(function, arguments, rank, size, folder):
    if size > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if Path("/proc").is_dir() else "lo0")
        store = distributed.FileStore(f"{folder}/store", size)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    try:
        result = function(*arguments)
    except Exception as error:
        result = error
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))


def in_processes(size, function, *arguments):
    """What each returned or raised; None for one that was killed. Several form a process group."""
    with tempfile.TemporaryDirectory() as folder:
        children = [
            _CONTEXT.Process(target=_child, args=(function, arguments, rank, size, folder))
            for rank in range(size)
        ]
        try:
            for child in children:
                child.start()
            for child in children:
                child.join(300)
                assert child.exitcode in (0, -signal.SIGKILL), "a process hung or crashed"
        finally:
            for child in children:
                child.kill()
        paths = [Path(folder, str(rank)) for rank in range(size)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def counting_steps(patch=setattr, die_at=None):
    """A list that grows with each step that is computed, not recalled; SIGKILL at step `die_at`."""
    computed, recalled = [], Checkpoint.recalled

    def counted(self, key, compute):
        def step():
            computed.append(1)
            if len(computed) == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return compute()

        return recalled(self, key, step)

    patch(Checkpoint, "recalled", counted)
    return computed


# So that a limit of 1GB streams a few thousand rows, in blocks of a few hundred.
SMALL_MEMORY = Policy(
    library_bytes=7e8 - 5e5, streamed_sample=(100, 200_000), block_cells=900, leg_blocks=2
)
