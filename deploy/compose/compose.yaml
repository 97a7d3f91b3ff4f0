# A gateway, a scheduler and a worker on the CPU. For a GPU, add `-f cuda.yaml`.
#
#   export SPILLWAY_CLUSTER_TOKEN=$(openssl rand -hex 16) SPILLWAY_API_KEY=$(openssl rand -hex 16)
#   docker compose -f compose.yaml up --build
name: spillway

x-role: &role
  image: spillway:0.1.0-cpu
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  stop_grace_period: 40s
  healthcheck:
    test: [CMD, curl, -fsS, "http://127.0.0.1:9090/readyz"]
    interval: 10s
    start_period: 30m

x-environment: &environment
  SPILLWAY_CLUSTER_TOKEN: ${SPILLWAY_CLUSTER_TOKEN:?set it to a secret of at least 16 characters}
  SPILLWAY_METRICS_PORT: "9090"
  SPILLWAY_DRAIN_TIMEOUT: "30"

# A variable with no value is passed on from your shell, if it is set there.
services:
  gateway:
    <<: *role
    command: [gateway, --port=1919, --scheduler=scheduler:1920]
    environment:
      <<: *environment
      # The gateway does not start without a key, unless the second is true.
      SPILLWAY_API_KEY:
      SPILLWAY_ALLOW_ANONYMOUS: ${SPILLWAY_ALLOW_ANONYMOUS:-false}
    ports: ["127.0.0.1:1919:1919"]
    # This also has it stop first, while the others can still finish its requests.
    depends_on: [worker]

  scheduler:
    <<: *role
    # Only one service builds the image, since several would race to export it.
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile.cpu}
    command: [scheduler, --port=1920]
    environment: *environment

  worker:
    <<: *role
    command: [worker, --scheduler=scheduler:1920]
    environment:
      <<: *environment
      SPILLWAY_DEVICE: cpu
      SPILLWAY_MODEL:
      HF_TOKEN:
    # Without it, Docker's seccomp profile refuses the calls that interleave weights over NUMA nodes.
    cap_add: [SYS_NICE]
    volumes: [cache:/cache]
    depends_on: [scheduler]

volumes:
  cache:
