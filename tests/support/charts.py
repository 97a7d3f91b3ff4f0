"""Renders and installs the Helm chart."""

import functools
import json
from typing import Any

import yaml

import kube
from containers import CHART

MONITORED = {"monitoring": {part: {"enabled": True} for part in ("serviceMonitor", "rules", "dashboard")}}


@functools.cache
def cluster() -> kube.Cluster:
    """The API server, with stand-ins for the Prometheus Operator's resources, which accept any fields."""
    for kind in ("ServiceMonitor", "PrometheusRule"):
        plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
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
