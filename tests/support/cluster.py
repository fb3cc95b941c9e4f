"""The private cluster, for tests, which skip on a machine without Slurm."""

import contextlib
import os

import pytest

from benchmarks import cluster


@contextlib.contextmanager
def private_cluster(**site):
    try:
        with cluster.private_cluster(**site) as variables:
            yield variables
    except cluster.ClusterError as error:
        if "apt-get install" in str(error) and os.environ.get("LOCKSTEP_REQUIRE_ALL") != "1":
            pytest.skip(str(error))
        raise
