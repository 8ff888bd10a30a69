apiVersion: apps/v1
kind: Deployment
metadata:
  name: embedstream-server
  labels: {app.kubernetes.io/name: embedstream-server}
spec:
  # `replicas` is left out, since each `kubectl apply` would reset the autoscaler's choice.
  selector:
    matchLabels: {app.kubernetes.io/name: embedstream-server}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: embedstream-server}
      annotations:
        prometheus.io/port: "9400"
    spec:
      containers:
        - name: embedstream
          image: WORKERS_IMAGE
          args: [serve, --host, 0.0.0.0, --port, "9400", --device, cpu]
          envFrom:
            - configMapRef: {name: embedstream}
          # The server takes requests from the network, so it does not get the broker's login.
          env:
            - name: EMBEDSTREAM_API_KEY # The pod does not start without this key.
              valueFrom:
                secretKeyRef: {name: embedstream-search, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: embedstream, key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 9400}
          lifecycle:
            preStop: # Requests keep arriving until every node has learned that the pod is stopping.
              exec: {command: [sleep, "5"]}
          resources: # While it changes models, the server holds both.
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: embedstream-server
  labels: {app.kubernetes.io/name: embedstream-server}
spec:
  selector: {app.kubernetes.io/name: embedstream-server}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
# This Service only lets Prometheus find each server, including servers that are not ready.
apiVersion: v1
kind: Service
metadata:
  name: embedstream-server-metrics
  labels: {app.kubernetes.io/name: embedstream-server}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: embedstream-server}
  ports:
    - {name: metrics, port: 9400, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: embedstream-server
  labels: {app.kubernetes.io/name: embedstream-server}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: embedstream-server}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
