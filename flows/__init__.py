"""Prefect flows, deployments and local services."""

import os

LAUNCHER = os.getppid()
"""The parent process, which in a deployment's run is the worker. It is read before the slow imports, as it may die."""
