# What the pods of the sink and the server have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sink-or-server
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: embedstream
          env:
            - name: EMBEDSTREAM_STORE
              valueFrom:
                secretKeyRef: {name: embedstream-search, key: store}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            - {name: scratch, mountPath: /home/embedstream, subPath: home}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
