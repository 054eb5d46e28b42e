apiVersion: apps/v1
kind: Deployment
metadata:
  name: dap
spec:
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
      containers:
        - name: dap
          image: dap:cpu  # your image, from bentoml containerize
          ports: [{name: http, containerPort: 3000}]
          envFrom: [{secretRef: {name: dap}}]  # DAP_STACK, DAP_TOKEN and the AWS_* variables
          env: [{name: XDG_CACHE_HOME, value: /cache}, {name: TMPDIR, value: /cache}]  # uploads use both
          volumeMounts: [{name: cache, mountPath: /cache}]
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {cpu: "2", memory: 4Gi}  # the thread count follows this quota
          startupProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /livez, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # until the Service has stopped sending requests
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes: [{name: cache, emptyDir: {sizeLimit: 20Gi}}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dap
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dap}
  minReplicas: 3
  maxReplicas: 20
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}
