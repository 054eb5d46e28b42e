# The equivalent of prometheus.yaml's scrape job, for the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: dap
spec:
  jobLabel: app
  selector:
    matchLabels: {app: dap}
  podMetricsEndpoints:
    - port: http
      authorization:  # without a read token, delete this field
        credentials: {name: dap, key: DAP_READ_TOKEN}
