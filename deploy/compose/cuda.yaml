# Puts the worker on an NVIDIA GPU. The host needs the driver and the NVIDIA Container Toolkit.
services:
  worker:
    image: spillway:0.1.0-cuda
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile.cuda}
    environment: {SPILLWAY_DEVICE: "cuda:0"}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
