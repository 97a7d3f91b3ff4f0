# promtool's unit tests of the alert rules. Each check lists every alert that fires at its time.
rule_files: [../../../deploy/helm/spillway/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a busy cluster that fails over once and loses one worker raises nothing
    interval: 1m
    input_series:
      - {series: 'spillway_leader{job="spillway", instance="a"}', values: 1x9 0x30}
      - {series: 'spillway_leader{job="spillway", instance="b"}', values: 0x10 1x29}
      - {series: 'up{job="spillway", instance="w"}', values: 1x9 0x2 1x27}
      - {series: 'up{job="other"}', values: 0x40}
      - {series: 'spillway_workers{job="spillway", model="m", health="ok"}', values: 1x9 0x5 1x24}
      - {series: 'spillway_workers{job="spillway", model="m", health="loading"}', values: 0x9 1x5 0x24}
      - {series: 'spillway_workers{job="spillway", model="retired", health="ok"}', values: 0x40}
      - {series: 'spillway_migrations_total{job="spillway", cause="lost"}', values: 0x9 8x30}
      - {series: 'spillway_migrations_total{job="spillway", cause="drain"}', values: 0+5x40}
      - {series: 'spillway_requests_total{job="spillway", outcome="ok"}', values: 0+1000x40}
      - {series: 'spillway_requests_total{job="spillway", outcome="invalid"}', values: 0+500x40}
      - {series: 'spillway_requests_total{job="spillway", outcome="failed"}', values: 0+1x40}
      - {series: 'spillway_preemptions_total{job="spillway"}', values: 0+2x40}
      - {series: 'spillway_queue_wait_seconds_bucket{job="spillway", le="10"}', values: 0+95x40}
      - {series: 'spillway_queue_wait_seconds_bucket{job="spillway", le="30"}', values: 0+100x40}
      - {series: 'spillway_queue_wait_seconds_bucket{job="spillway", le="+Inf"}', values: 0+100x40}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: each cluster is judged by itself
    interval: 1m
    input_series:
      - {series: 'spillway_leader{job="spillway", namespace="none"}', values: 0x20}
      - {series: 'spillway_leader{job="spillway", namespace="two", instance="a"}', values: 1x20}
      - {series: 'spillway_leader{job="spillway", namespace="two", instance="b"}', values: 1x20}
      - {series: 'spillway_workers{job="spillway", namespace="none", model="", health="ok"}', values: 0x20}
      - {series: 'spillway_workers{job="spillway", namespace="two", model="slow", health="degraded"}', values: 1x20}
      - {series: 'spillway_workers{job="spillway", namespace="two", model="down", health="ok"}', values: 0x20}
      - {series: 'spillway_workers{job="spillway", namespace="two", model="down", health="unavailable"}', values: 2x20}
    promql_expr_test:
      - expr: &firing count by (alertname, namespace, model) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="SpillwayNoLeader", namespace="none"}', value: 1}
          - {labels: '{alertname="SpillwayNoWorkers", namespace="none"}', value: 1}
          - {labels: '{alertname="SpillwaySeveralLeaders", namespace="two"}', value: 1}
          - {labels: '{alertname="SpillwayModelUnavailable", namespace="two", model="down"}', value: 1}

  - name: a model that the scheduler forgets, or that its successor never hears of, is missed
    interval: 1m
    input_series:
      - {series: 'spillway_leader{job="spillway"}', values: 1x120}
      - {series: 'spillway_workers{job="spillway", model="kept", health="ok"}', values: 1x120}
      - {series: 'spillway_workers{job="spillway", model="forgotten", health="ok"}', values: 1x5 0x114}
      - {series: 'spillway_workers{job="spillway", model="unheard", health="ok"}', values: 1x5 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="SpillwayModelUnavailable", model="forgotten"}', value: 1}
          - {labels: '{alertname="SpillwayModelUnavailable", model="unheard"}', value: 1}

  - name: schedulers that are gone, and workers that are ill
    interval: 1m
    input_series:
      - {series: 'up{job="spillway", instance="s"}', values: 0x20}
      - {series: 'spillway_worker_health{job="spillway", pod="w-0", health="unavailable"}', values: 1x20}
      - {series: 'spillway_worker_health{job="spillway", pod="w-1", health="unavailable"}', values: 0x20}
      - {series: 'spillway_kernel_fallbacks{job="spillway", pod="w-0"}', values: 6x20}
      - {series: 'spillway_kernel_fallbacks{job="spillway", pod="w-2"}', values: 0x20}
      - {series: 'spillway_kernel_fallbacks{job="spillway", pod="w-1"}', values: 3x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="SpillwayNoLeader"}', value: 1}
          - {labels: '{alertname="SpillwayProcessDown"}', value: 1}
          - {labels: '{alertname="SpillwayWorkerUnavailable"}', value: 1}
          - {labels: '{alertname="SpillwayKernelFallback"}', value: 1}
    alert_rule_test:
      - alertname: SpillwayProcessDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: spillway, instance: s, severity: warning}
            exp_annotations: {summary: s does not answer Prometheus.}

  - name: too much load, and workers that keep dying
    interval: 1m
    input_series:
      - {series: 'spillway_leader{job="spillway"}', values: 1x40}
      - {series: 'spillway_requests_total{job="spillway", outcome="ok"}', values: 0+90x40}
      - {series: 'spillway_requests_total{job="spillway", outcome="overloaded"}', values: 0+5x40}
      - {series: 'spillway_requests_total{job="spillway", outcome="unavailable"}', values: 0+5x40}
      - {series: 'spillway_migrations_total{job="spillway", cause="lost"}', values: 0+1x40}
      - {series: 'spillway_preemptions_total{job="spillway"}', values: 0+12x40}
      - {series: 'spillway_queue_wait_seconds_bucket{job="spillway", le="10"}', values: 0+80x40}
      - {series: 'spillway_queue_wait_seconds_bucket{job="spillway", le="30"}', values: 0+100x40}
      - {series: 'spillway_queue_wait_seconds_bucket{job="spillway", le="+Inf"}', values: 0+100x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SpillwayRequestsFailing"}', value: 1}
          - {labels: '{alertname="SpillwayOverloaded"}', value: 1}
          - {labels: '{alertname="SpillwayWorkersDying"}', value: 1}
          - {labels: '{alertname="SpillwayKvPressure"}', value: 1}
          - {labels: '{alertname="SpillwayLongQueueWait"}', value: 1}
    alert_rule_test:
      - alertname: SpillwayRequestsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 5% of requests fail through no fault of their own.}
