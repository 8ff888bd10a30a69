apiVersion: apps/v1
kind: Deployment
metadata:
  name: embedstream-sink
  labels: {app.kubernetes.io/name: embedstream-sink}
spec:
  replicas: 1 # A second sink would only stand by, so the sink has no autoscaler.
  progressDeadlineSeconds: 21600 # The pod is ready only after the first fill and the index build, which can take hours.
  selector:
    matchLabels: {app.kubernetes.io/name: embedstream-sink}
  template:
    metadata:
      labels: {app.kubernetes.io/name: embedstream-sink}
      annotations:
        prometheus.io/port: "9400"
    spec:
      containers:
        - name: embedstream
          image: WORKERS_IMAGE
          args: [sink]
          envFrom:
            - configMapRef: {name: embedstream}
            - secretRef: {name: embedstream, optional: true} # for the broker's login
          ports:
            - {name: http, containerPort: 9400}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
---
# This Service only lets Prometheus find the sink, even if the sink is not ready.
apiVersion: v1
kind: Service
metadata:
  name: embedstream-sink
  labels: {app.kubernetes.io/name: embedstream-sink}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: embedstream-sink}
  ports:
    - {name: metrics, port: 9400, targetPort: http}
