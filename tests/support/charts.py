"""Renders and installs the Helm chart."""

import functools
import json
from typing import Any

import yaml

import kube
from containers import CHART

MONITORED = {"monitoring": {part: {"enabled": True} for part in ("serviceMonitor", "rules", "dashboard")}}
TO_ZERO = {"autoscaling": {"enabled": True, "minReplicas": 0, "keda": {"serverAddress": "http://prometheus:9090"}}}
CUSTOM = [
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("keda.sh", "v1alpha1", "ScaledObject"),
]


@functools.cache
def cluster() -> kube.Cluster:
    """The API server, with stand-ins for the Prometheus Operator's and KEDA's resources, which accept any fields."""
    for group, version, kind in CUSTOM:
        plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
            },
        }
        kube.shared().kubectl("apply", "-f", "-", stdin=json.dumps(definition))
    kube.shared().kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
    return kube.shared()


def render(values: Any, name: str = "spillway", namespace: str = "default") -> list[Any]:
    text = cluster().helm("template", name, CHART, "-n", namespace, "-f", "-", stdin=json.dumps(values))
    return [document for document in yaml.safe_load_all(text) if document]


def install(namespace: str, values: Any) -> str:
    """Installs or upgrades the release `spillway`, and returns what Helm prints."""
    return cluster().helm(
        "upgrade", "--install", "spillway", CHART, "-n", namespace, "-f", "-", stdin=json.dumps(values)
    )
