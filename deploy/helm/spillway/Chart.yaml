apiVersion: v2
name: spillway
description: A server for mixture-of-experts language models larger than the GPU
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
