import os
import signal
from pathlib import Path

import jax
import pandas as pd
import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of reference data. Its absence skips a test, and fails it in CI."""
    folder = SHARED / "data"
    if not folder.is_dir():
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report("the reference data is not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def crf(shared_data):
    """Head loss through a filter: nine runs of 19 rows."""
    names = ["rate", "v", "depth", "L", "p", "d", "loss"]
    return pd.read_csv(shared_data / "crf.csv", header=0, names=names)


@pytest.fixture(scope="session")
def run1(crf):
    return crf["rate"].to_numpy()[:19], crf["loss"].to_numpy()[:19]


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
