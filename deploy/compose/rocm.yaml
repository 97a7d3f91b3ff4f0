# Gives the worker the host's AMD GPU.
services:
  worker:
    image: spillway:0.1.0-rocm
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile.rocm}
    environment: {SPILLWAY_DEVICE: "hip:0"}
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:?set it to the group of /dev/kfd, which `stat -c %g /dev/kfd` prints}"]
