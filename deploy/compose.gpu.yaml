# Gives each rank of compose.yaml a GPU. It needs the NVIDIA Container Toolkit.
#
#   docker compose --file compose.yaml --file compose.gpu.yaml up --build
#
# With one card, set SOUTH_GPU=0.

services:
  north-rank:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${NORTH_GPU:-0}"], capabilities: [gpu]}

  south-rank:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${SOUTH_GPU:-1}"], capabilities: [gpu]}
