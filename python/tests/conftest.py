import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import rdma_kit

os.environ.setdefault("RDMA_DEVICE", "soft0")

PAIR = """
import os, sys, time, numpy as np, rdma_kit
owner, user = rdma_kit.Engine("127.0.0.1:0"), rdma_kit.Engine()
to_owner = user.connect(owner.address)
to_user = owner.accept(10)
"""


@pytest.fixture(params=["shared memory", "TCP"])
def pair(request, monkeypatch):
    """Two engines, and each one's peer."""
    if request.param == "TCP":
        monkeypatch.setenv("RDMA_SOFT_PROFILE", "remote")
    with rdma_kit.Engine("127.0.0.1:0") as owner, rdma_kit.Engine() as user:
        to_owner = user.connect(owner.address)
        to_user = owner.accept(10)
        assert to_owner.rails[0].transport == request.param
        tags = iter(range(256))

        def share(arrays, access):
            tag = str(next(tags))
            is_pool = isinstance(arrays, rdma_kit.Pool)
            to_user.share(arrays if is_pool else owner.pool(arrays, access), tag)
            return to_owner.pool(tag, 10)

        yield SimpleNamespace(
            owner=owner, user=user, to_owner=to_owner, to_user=to_user, share=share
        )


@pytest.fixture
def engine():
    with rdma_kit.Engine("127.0.0.1:0") as engine:
        yield engine


@pytest.fixture
def start():
    """Starts a program, by default after the lines that make a pair."""
    started = []

    def start(program, *arguments, before=PAIR, **environment):
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", before + textwrap.dedent(program), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def run(start):
    """Gives the output of a program, which must end cleanly."""

    def run(program, *arguments, **options):
        process = start(program, *arguments, **options)
        output, errors = process.communicate(timeout=50)
        assert (process.returncode, errors) == (0, "")
        return output.strip()

    return run
