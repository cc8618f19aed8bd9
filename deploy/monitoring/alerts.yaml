# Prometheus alert rules. They expect a scrape job called baton; docs/monitoring.md has one.
# Every gateway reports the whole fleet, so each rule takes `max` across gateways before it adds anything up.
groups:
  - name: baton
    rules:
      - alert: BatonDown
        expr: absent(up{job="baton"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway gives its metrics.
          description: The gateways are down, Redis is, or Prometheus's API key is refused. Run `baton doctor`.

      - alert: BatonNoWorker
        expr: >-
          max by (model) (baton_traffic_jobs_waiting{traffic="live"}) > 0
          and max by (model) (baton_workers{state="ready"}) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests wait for {{ $labels.model }}, and no worker is ready.
          description: "`baton status` shows whether one is loading, or has failed."

      - alert: BatonWorkerFailed
        expr: max by (model) (baton_workers{state="failed"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.model }} has failed.
          description: "`baton status` gives its error."

      - alert: BatonRequestsFailing
        expr: >-
          sum by (model) (max by (model, outcome)
            (rate(baton_traffic_jobs_ended_total{traffic="live", outcome!~"completed|cancelled|invalid_request|context_length_exceeded"}[5m])))
          / sum by (model) (max by (model, outcome) (rate(baton_traffic_jobs_ended_total{traffic="live"}[5m])))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of live requests for {{ $labels.model }} fail through no fault of theirs."
          description: The outcome in the gateways' logs says how.

      - alert: BatonQueueSlow
        expr: >-
          max by (model) (baton_oldest_wait_seconds) > 10
          and max by (model) (baton_workers{state="ready"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A live request has waited {{ $value | humanizeDuration }} for {{ $labels.model }}.
          description: Its workers are full. Add one, or raise --max-batch.

      - alert: BatonFirstTokenSlow
        expr: >-
          histogram_quantile(0.95, max by (model, le)
            (rate(baton_traffic_first_token_seconds_bucket{traffic="live"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One live request in 20 waits {{ $value | humanizeDuration }} for the first token of {{ $labels.model }}.
          description: queue_ms and load_ms in the gateways' logs say how much of that is not the prompt's.

      - alert: BatonCacheFull
        expr: max by (model) (baton_kv_pages_used) / max by (model) (baton_kv_pages) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Running jobs fill the KV caches of {{ $labels.model }}.
          description: Add a worker, or raise --kv-cache-tokens.

      - alert: BatonRequestKilledWorkers
        expr: max by (model, traffic) (increase(baton_traffic_jobs_ended_total{outcome="job_killed_workers"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request kept killing workers of {{ $labels.model }}, and was given up on.
          description: /v1/fleet/dead lists such requests.

      - alert: BatonBatchesStalled
        expr: >-
          max by (model) (baton_traffic_jobs_waiting{traffic="batch"}) > 0
          and max by (model) (increase(baton_traffic_prompt_tokens_total{traffic="batch"}[30m])) == 0
          and max by (model) (baton_traffic_jobs_running{traffic="batch"}) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Batches for {{ $labels.model }} make no progress.
          description: They run only on capacity that live requests leave idle.

      - alert: BatonRedisFull
        expr: max by (code) (increase(baton_error_responses_total{code="redis_full"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Redis has been out of memory, and requests were refused.
          description: Raise its maxmemory, or lower --file-ttl.
