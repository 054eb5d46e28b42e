# Merge this into the configuration of a Prometheus that runs in the cluster.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: dap
    # Mount the key DAP_READ_TOKEN of the secret `dap` here. Without a read token, delete this line.
    authorization: {credentials_file: /etc/prometheus/dap/DAP_READ_TOKEN}
    kubernetes_sd_configs: [{role: pod}]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app, __meta_kubernetes_pod_container_port_name]
        regex: dap;http
        action: keep
