"""Schedulers elect a leader through a Lease on a real API server."""

import contextlib
import signal

import grpc
import pytest

import kube
from harness import run, wait_until
from operations import DIRECT, Relay, Role, call

# Counting leaves no near ties, so a resumed request picks the same tokens.
COUNT = {"prompt": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,", "temperature": 0, "ignore_eos": True, "max_tokens": 60}
COUNTED = "".join(f" {number}," for number in range(11, 26))
SHORT, ENDLESS = 5, 3600


@pytest.fixture
def namespace():
    return kube.shared().namespace()


def account(namespace, verbs="get,create,update"):
    """The kubeconfig of a service account that may do just this to Leases."""
    name = verbs.replace(",", "-")
    for what in (
        ["serviceaccount", name],
        ["role", name, f"--verb={verbs}", "--resource=leases.coordination.k8s.io"],
        ["rolebinding", name, f"--role={name}", f"--serviceaccount={namespace}:{name}"],
    ):
        kube.shared().kubectl("-n", namespace, "create", *what)
    return kube.shared().kubeconfig_of(namespace, name)


def only(kubeconfig):
    """Variables that leave a scheduler no other cluster to find, and no proxy."""
    others = ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "HTTPS_PROXY", "https_proxy"]
    return {"KUBECONFIG": str(kubeconfig), **dict.fromkeys(others)}


def scheduler(kubeconfig, identity, duration, expect):
    flags = ["--lease", "main", "--lease-identity", identity, "--lease-duration", duration]
    with contextlib.ExitStack() as stack:
        role = stack.enter_context(Role("scheduler", *flags, env=only(kubeconfig)))
        role.wait_readiness(expect)
        stack.pop_all()
    return role


def lease(namespace):
    return kube.shared().get(namespace, "lease", "main")["spec"]


def test_streams_carry_on_when_the_leader_stops_and_when_it_dies(namespace, smollm2):
    kubeconfig = account(namespace)
    with (
        # Its Lease outlasts the test, so only a release can hand it on.
        scheduler(kubeconfig, "first", ENDLESS, '"ok"') as first,
        scheduler(kubeconfig, "second", SHORT, "first") as second,
        contextlib.closing(Relay(first.port, second.port)) as service,
        Role("gateway", "--scheduler", service.address) as gateway,
        Role("worker", "--scheduler", service.address, "--model", smollm2, "--device", "cpu") as worker,
    ):
        assert [second.probe(path).status for path in ("/livez", "/readyz")] == [200, 503]
        assert [role.metrics()("leader") for role in (first, second)] == [1, 0]
        gateway.wait_readiness("ok")

        def count_through(leader, signum, heir):
            events = gateway.stream("/v1/completions", COUNT)
            head = next(events)
            worker.process.send_signal(signal.SIGSTOP)
            leader.process.send_signal(signum)
            leader.process.wait(60)
            worker.process.send_signal(signal.SIGCONT)
            service.ports.remove(leader.port)
            assert "".join(event["choices"][0]["text"] for event in [head, *events]) == COUNTED
            assert gateway.health()["scheduler"]["pid"] == heir.pid and heir.metrics()("leader") == 1

        count_through(first, signal.SIGTERM, second)
        assert first.process.returncode == 0 and lease(namespace)["holderIdentity"] == "second"
        with scheduler(kubeconfig, "third", SHORT, "second") as third:
            service.ports.append(third.port)
            count_through(second, signal.SIGKILL, third)
            assert (lease(namespace)["holderIdentity"], lease(namespace)["leaseTransitions"]) == ("third", 2)
        assert gateway.metrics()("resubmissions_total") >= 2


def test_a_leader_that_is_cut_off_stops_before_the_standby_starts_and_can_lead_again(namespace, tmp_path):
    direct, relayed = account(namespace), tmp_path / "kubeconfig"
    with contextlib.closing(Relay(kube.shared().port)) as link:
        relayed.write_text(direct.read_text().replace(kube.shared().url, f"https://{link.address}"))
        with (
            scheduler(relayed, "first", SHORT, '"ok"') as first,
            scheduler(direct, "second", ENDLESS, "first") as second,
            grpc.insecure_channel(first.address, DIRECT) as channel,
        ):
            states = call(channel, "Scheduler/WatchCluster")
            next(states)
            link.flowing.clear()
            with pytest.raises(grpc.RpcError) as cut:
                list(states)
            assert cut.value.code() == grpc.StatusCode.UNAVAILABLE
            (began,) = wait_until(lambda: second.lines("and leads"), "the takeover")
            assert first.lines("could not renew")[-1]["timestamp"] < began["timestamp"]
            assert first.wait_readiness("cannot be reached").status == 503 and first.metrics()("leader") == 0

            link.flowing.set()
            first.wait_readiness("second")
            assert second.stop() == 0
            first.wait_readiness('"ok"')
            with grpc.insecure_channel(first.address, [*DIRECT, ("grpc.use_local_subchannel_pool", 1)]) as again:
                assert next(call(again, "Scheduler/WatchCluster"))
    assert "holderIdentity" not in lease(namespace)


def test_a_missing_right_is_named_at_the_start(namespace):
    def start(kubeconfig, *flags):
        return run("scheduler", "--port", 0, "--lease", "main", "--log-level", "warn", *flags, env=only(kubeconfig))

    for missing, verbs in [("get", "create,update"), ("create", "get,update"), ("update", "get,create")]:
        start(account(namespace, verbs)).assert_mistake(f"refuses to {missing} the Lease {namespace}/main", "Role")
    start(kube.shared().kubeconfig, "--lease-namespace", "absent").assert_mistake("absent", "--lease-namespace")
    start(kube.shared().folder / "absent").assert_mistake("KUBECONFIG")
    start(kube.shared().kubeconfig, "--lease", "../Main").assert_mistake("--lease", "lower-case")
