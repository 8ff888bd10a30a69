apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kafka] # or ../redis
images:
  - {name: registry.example.com/embedstream, newName: registry.example.com/embedstream-cuda}
configMapGenerator:
  - name: embedstream
    behavior: merge
    literals: [EMBEDSTREAM_DEVICE=cuda]
patches:
  - path: deployment.yaml
  - target: {kind: ScaledObject}
    patch: |-
      - {op: replace, path: /spec/maxReplicaCount, value: 4}
