"""What the tests on a local Spark share."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest


def require_java():
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(home, "bin")) if home else None)
    # macOS has a java command even where there is no Java.
    if not java or subprocess.run([java, "-version"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Spark needs Java 17 or later")


def loopback_settings(warehouse):
    return {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.task.cpus": "1",  # the JVM outlives a session, and keeps the settings of its first
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "32",
        "spark.sql.shuffle.partitions": "2",
        # These queries are too small to repay planning again, or compiling Java for each.
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        "spark.sql.warehouse.dir": str(warehouse),
    }


def collect(result):
    """The columns after the first, which holds row numbers, in the order of those."""
    (dtype,) = {dtype for _, dtype in result.dtypes[1:]}
    rows = sorted(result.collect(), key=lambda row: row[0])
    return np.array([row[1:] for row in rows], {"float": "float32", "double": "float64"}[dtype])
