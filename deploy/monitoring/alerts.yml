groups:
  - name: aviary
    rules:
      - alert: AviaryDown
        expr: up{job="aviary"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics. It is down, or refuses the scrape's key."

      - alert: AviaryModelDown
        expr: aviary_model_healthy == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_id }} has no ready replica. `aviary status` gives the cause."

      - alert: AviaryRequestsFailing
        expr: |
          sum without (code) (rate(aviary_requests_errored_total{code=~"internal_error|model_unavailable"}[5m]))
            / rate(aviary_requests_started_total[5m]) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_id }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: AviaryQueueFull
        expr: |
          sum without (code) (rate(aviary_requests_errored_total{code="queue_full"}[5m]))
            / rate(aviary_requests_started_total[5m]) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_id }} turns requests away. Raise its max_replicas."

      - alert: AviarySlowFirstToken
        expr: histogram_quantile(0.95, rate(aviary_time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty requests to {{ $labels.model_id }} waits {{ $value | humanizeDuration }} to start."

      - alert: AviaryKVCacheShort
        expr: rate(aviary_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_id }} keeps preempting. Raise max_batch_total_tokens, or add replicas."

      - alert: AviaryWorkersRestarting
        expr: increase(aviary_worker_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_id }} keeps losing workers. Check whether their nodes run out of memory."

      - alert: AviaryRolloverFailed
        expr: increase(aviary_rollovers_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A new version of {{ $labels.model_id }} could not start. Check that the old one serves."

      - alert: AviaryFallingBack
        expr: sum without (to) (rate(aviary_fallbacks_total[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Other models keep answering for {{ $labels.model_id }}, which is full or down."

      - alert: AviaryStateProblem
        expr: aviary_state_problems > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A file of the state is damaged or cannot be saved. `aviary status` names it."

      - alert: AviaryKeyFileMistake
        expr: aviary_key_file_mistakes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The key file has a mistake, so keys added to it do not work. `aviary status` names it."
