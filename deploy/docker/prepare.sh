# What every image needs: certificates for the hub, curl for health checks, and a user who owns the cache.
set -eu
apt-get update
apt-get install -y --no-install-recommends ca-certificates curl
rm -rf /var/lib/apt/lists/*
groupadd --gid 10001 spillway
useradd --uid 10001 --gid 10001 --home-dir /cache --shell /usr/sbin/nologin spillway
install -d -o spillway -g spillway /cache
