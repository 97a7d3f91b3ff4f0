# Alert rules for a Prometheus that scrapes every role's --metrics-port under the job `spillway`.
# The labels `namespace` and `service` tell clusters apart, and may be absent.
groups:
  - name: spillway
    rules:
      - alert: SpillwayNoLeader
        expr: |
          max by (namespace, service) (spillway_leader{job="spillway"}) == 0
            or absent(spillway_leader{job="spillway"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No scheduler leads, so no request is served. The schedulers' logs say why.

      - alert: SpillwaySeveralLeaders
        expr: sum by (namespace, service) (spillway_leader{job="spillway"}) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Several schedulers lead, and split the workers between them. Give all the same --lease.

      # A scheduler forgets a model whose workers are gone, so this remembers it for a day.
      - alert: SpillwayModelUnavailable
        expr: |
          sum by (namespace, service, model) (max_over_time(spillway_workers{job="spillway", model!=""}[1d])) > 0
            unless sum by (namespace, service, model) (spillway_workers{job="spillway", health=~"ok|degraded"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No worker of {{ $labels.model }} can serve. A gateway's /health says why, unless they are all gone.

      - alert: SpillwayNoWorkers
        expr: sum by (namespace, service) (spillway_workers{job="spillway"}) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No worker has reached the scheduler. Look for pending pods, and for refusals in the workers' logs.

      - alert: SpillwayRequestsFailing
        expr: |
          sum by (namespace, service) (rate(spillway_requests_total{job="spillway", outcome=~"failed|unavailable"}[5m]))
            / sum by (namespace, service) (rate(spillway_requests_total{job="spillway"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail through no fault of their own."

      - alert: SpillwayProcessDown
        expr: up{job="spillway"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} does not answer Prometheus."

      - alert: SpillwayWorkerUnavailable
        expr: spillway_worker_health{job="spillway", health="unavailable"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} cannot serve. Its log gives the reason and the remedy."

      - alert: SpillwayKernelFallback
        expr: |
          spillway_kernel_fallbacks{job="spillway"} > 0
            unless ignoring (health) spillway_worker_health{job="spillway", health="unavailable"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.pod $labels.instance }} serves on slower kernels. A gateway's /health says why."

      - alert: SpillwayWorkersDying
        expr: sum by (namespace, service) (rate(spillway_migrations_total{job="spillway", cause="lost"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Requests keep losing their workers. Look for restarts, and for kills over a memory limit.

      - alert: SpillwayOverloaded
        expr: sum by (namespace, service) (rate(spillway_requests_total{job="spillway", outcome="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused because the queue is full. Add workers.

      - alert: SpillwayLongQueueWait
        expr: |
          histogram_quantile(0.9,
            sum by (namespace, service, le) (rate(spillway_queue_wait_seconds_bucket{job="spillway"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in ten waits over 10 s for a worker. Add workers.

      - alert: SpillwayKvPressure
        expr: sum by (namespace, service) (rate(spillway_preemptions_total{job="spillway"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep being preempted for KV pages. Add workers, or lower --max-running-requests.
