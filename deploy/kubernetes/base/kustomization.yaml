apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml]
labels:
  - pairs: {app.kubernetes.io/name: embedstream}
    includeSelectors: true
# A change here renames the ConfigMap, which restarts the workers.
configMapGenerator:
  - name: embedstream
    literals:
      - EMBEDSTREAM_INPUT=texts
      - EMBEDSTREAM_OUTPUT=vectors
      - EMBEDSTREAM_MODEL=sentence-transformers/all-MiniLM-L6-v2
      - EMBEDSTREAM_METRICS_PORT=9400
      - EMBEDSTREAM_SHUTDOWN_TIMEOUT=25
