# Gives the workers this machine's GPUs: docker compose -f compose.yaml -f compose.gpu.yaml up
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
