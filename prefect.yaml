# Deploy with `prefect deploy --all`, once a worker has made the pool:
#   python -m xyzflow.flows.worker
name: xyzflow

# Workers have XYZFlow installed, so there is no code to fetch. Relative paths start from the worker's own folder.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  deployment: &deployment
    name: xyzflow
    work_pool:
      name: xyzflow
      job_variables:
        working_dir: .

deployments:
  - <<: *deployment
    entrypoint: xyzflow.flows.end_to_end.pipeline
  - <<: *deployment
    entrypoint: xyzflow.flows.stages.prepare
  - <<: *deployment
    entrypoint: xyzflow.flows.stages.teacher
  - <<: *deployment
    entrypoint: xyzflow.flows.stages.generate
  - <<: *deployment
    entrypoint: xyzflow.flows.stages.distill
  - <<: *deployment
    entrypoint: xyzflow.flows.stages.adversarial
  - <<: *deployment
    entrypoint: xyzflow.flows.stages.evaluate
  - <<: *deployment
    entrypoint: xyzflow.flows.stages.generate_shards
  - <<: *deployment
    entrypoint: xyzflow.flows.studies.sweep
