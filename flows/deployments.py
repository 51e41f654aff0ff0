"""The deployments of prefect.yaml, for an installed package, which has no such file.

`python -m xyzflow.flows.deployments` registers them, and their work pool, with the server at PREFECT_API_URL.
"""

from contextlib import suppress

from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists
from prefect.workers.process import ProcessWorker

from .end_to_end import pipeline
from .stages import FLOWS, generate_shards
from .studies import sweep

NAME = POOL = "xyzflow"

DEPLOYED = [pipeline, *FLOWS.values(), generate_shards, sweep]


def register() -> None:
    with get_client(sync_client=True) as client:
        with suppress(ObjectAlreadyExists):
            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
        for flow in DEPLOYED:
            client.create_deployment(
                client.create_flow(flow),
                NAME,
                description=flow.description,
                entrypoint=f"{flow.fn.__module__}.{flow.fn.__name__}",
                work_pool_name=POOL,
                parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
                enforce_parameter_schema=True,
                job_variables={"working_dir": "."},
                pull_steps=[{"prefect.deployments.steps.set_working_directory": {"directory": "."}}],
            )


if __name__ == "__main__":
    register()
