# Prometheus alerting rules for one stack, scraped as the job `dap`. Adjust the thresholds to your traffic.
groups:
  - name: dap
    rules:
      - alert: DapReplicaDown
        expr: up{job="dap"} == 0 or absent(up{job="dap"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot be scraped. Check that it runs, and that Prometheus has the read token.
      - alert: DapStackFault
        expr: dap_fault{job="dap"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The stack is unreachable, damaged or deleted. /v1/status on {{ $labels.instance }} has the cause.
      - alert: DapVersionSkew
        expr: max(dap_version{job="dap"}) != min(dap_version{job="dap"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replicas serve different versions of the stack.
      - alert: DapServerErrors
        expr: >-
          sum(rate(dap_request_seconds_count{job="dap", status=~"5.."}[5m]))
          / sum(rate(dap_request_seconds_count{job="dap"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 2% of requests fail. If the status is 503 and dap_fault is 0, add replicas.
      - alert: DapHighLatency
        expr: >-
          histogram_quantile(0.99, sum by (le) (
            rate(dap_request_seconds_bucket{job="dap", route=~"POST .*(classif|infer).*", status="200"}[5m])
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The 99th percentile of classification latency is above 1 s.
      - alert: DapUnknownImages
        expr: >-
          sum(rate(dap_unknowns_total{job="dap"}[30m])) / sum(rate(dap_predictions_total{job="dap"}[30m])) > 0.2
          and sum(increase(dap_predictions_total{job="dap"}[30m])) > 100
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: More than 20% of images are flagged as unknown. New classes may need a task.
