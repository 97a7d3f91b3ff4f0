# On a tag such as v0.1.0: builds the archives with deploy/release.py, tries them, and publishes them.
#
# If the repository's variable IMAGE_REPOSITORY is HOST/OWNER/NAME, it also pushes the images there, with the secrets
# REGISTRY_USER and REGISTRY_TOKEN.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUST: 1.95.0

jobs:
  kernels:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup default "$RUST"
      - run: deploy/release.py --tag "$GITHUB_REF_NAME" --only-kernels kernels.bundle
      - uses: actions/upload-artifact@v4
        with:
          name: kernels
          path: kernels.bundle

  build:
    needs: kernels
    runs-on: ubuntu-24.04
    container: ${{ matrix.image }}
    strategy:
      matrix:
        include:
          # A program needs the glibc that it was built on, so this one is built on the oldest that it is to run on.
          - name: linux
            image: almalinux:8
            install: dnf install -y gcc gcc-c++ git make python3.12
            target: x86_64-unknown-linux-gnu
            flags: --max-glibc 2.28
          - name: hip
            image: rocm/dev-ubuntu-24.04:6.4.1
            install: apt-get update && apt-get install -y build-essential curl git python3.12
            target: x86_64-unknown-linux-gnu
            flags: --features hip
          # ROCm's library has its major version in its name, so each needs a program of its own.
          - name: hip-rocm7
            image: rocm/dev-ubuntu-24.04:7.0
            install: apt-get update && apt-get install -y build-essential curl git python3.12
            target: x86_64-unknown-linux-gnu
            flags: --features hip --suffix rocm7
          - name: windows
            image: ubuntu:24.04
            install: apt-get update && apt-get install -y build-essential curl gcc-mingw-w64-x86-64-win32 git python3.12
            target: x86_64-pc-windows-gnu
    env:
      DEBIAN_FRONTEND: noninteractive
      HIP_PATH: /opt/rocm
    steps:
      - run: ${{ matrix.install }}
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: kernels
      - name: Install Rust
        run: |
          curl --proto '=https' -sSf -o /tmp/rustup.sh https://sh.rustup.rs
          sh /tmp/rustup.sh -y --profile minimal --default-toolchain "$RUST" --target ${{ matrix.target }}
          echo "$HOME/.cargo/bin" >> "$GITHUB_PATH"
          git config --global --add safe.directory "$PWD"
      - run: python3.12 deploy/release.py --kernels kernels.bundle --target ${{ matrix.target }} ${{ matrix.flags }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.name }}
          path: dist

  check:
    needs: build
    runs-on: ${{ matrix.system }}
    defaults:
      run:
        shell: bash
    strategy:
      matrix:
        include:
          - name: linux
            system: ubuntu-24.04
            flags: --cpus Haswell,qemu64
          - name: windows
            system: windows-2022
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.name }}
          path: dist
      - if: matrix.name == 'linux'
        run: sudo apt-get update && sudo apt-get install -y qemu-user
      - run: python -X utf8 tests/manual/check_archive.py dist/spillway-* ${{ matrix.flags }}

  images:
    needs: check
    if: vars.IMAGE_REPOSITORY != ''
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        flavor: [cpu, cuda, rocm]
    env:
      REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
      FLAVOR: ${{ matrix.flavor }}
    steps:
      - name: Free disk space
        # ROCm's base and the build take more than a runner is sure to have.
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: docker build -f "deploy/docker/Dockerfile.$FLAVOR" -t spillway .
      - name: Try it
        run: |
          docker run --rm --read-only --tmpfs /tmp --volume /cache --cap-drop ALL spillway \
            chat --model HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --temperature 0 \
            "What is the capital of France?" > answer
          grep Paris answer
      - name: Push
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: |
          printenv REGISTRY_TOKEN | docker login "${REPOSITORY%%/*}" --username "$REGISTRY_USER" --password-stdin
          image=$REPOSITORY:${GITHUB_REF_NAME#v}-$FLAVOR
          docker tag spillway "$image"
          docker push "$image"
          echo "$image is $(docker inspect --format '{{index .RepoDigests 0}}' "$image")" >> "$GITHUB_STEP_SUMMARY"

  publish:
    needs: [check, images]
    # The archives are also published where there is no registry for the images.
    if: ${{ !cancelled() && needs.check.result == 'success' && contains(fromJSON('["success", "skipped"]'), needs.images.result) }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          mv dist-*/spillway-* .
          cat dist-*/SHA256SUMS > SHA256SUMS
          sha256sum --check SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes spillway-* SHA256SUMS
