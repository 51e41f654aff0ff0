"""Prefect flows, deployments and local services."""

import os

LAUNCHER = os.getppid()
"""In a deployment's run, the worker. It is read before the slow imports, during which the worker may die."""
