"""Prefect flows, deployments and local services."""
