# What both variants share. Apply it with cpu.yaml or gpu.yaml; docs/scale.md has the steps.
apiVersion: v1
kind: Service
metadata:
  name: dap
spec:
  selector: {app: dap}
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dap
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: dap}
