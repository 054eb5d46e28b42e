apiVersion: apps/v1
kind: Deployment
metadata:
  name: dap
spec:
  replicas: 2  # fixed, since CPU use says little of a GPU's load
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a surge pod would wait for a spare GPU
  selector:
    matchLabels: {app: dap}
  template:
    metadata:
      labels: {app: dap}
      # Annotations cannot carry DAP_READ_TOKEN. With one, scrape as monitoring/ shows.
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "3000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named dap would set DAP_* variables
      terminationGracePeriodSeconds: 45  # the pause before SIGTERM, and time for requests in flight
      securityContext: {runAsNonRoot: true, runAsUser: 1034, fsGroup: 1034}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: dap
          image: dap:gpu  # your image, with onnxruntime-gpu in bentofile.yaml
          ports: [{name: http, containerPort: 3000}]
          envFrom: [{secretRef: {name: dap}}]  # DAP_STACK, DAP_TOKEN and the AWS_* variables
          env: [{name: XDG_CACHE_HOME, value: /cache}, {name: TMPDIR, value: /cache}]  # uploads use both
          volumeMounts: [{name: cache, mountPath: /cache}]
          resources:
            requests: {cpu: "8", memory: 4Gi}
            limits: {cpu: "8", memory: 8Gi, nvidia.com/gpu: 1}
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # until the Service has stopped sending requests
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes: [{name: cache, emptyDir: {sizeLimit: 20Gi}}]
