# Adds a sink and a search server to the workers, and changes nothing about the workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kafka # or ../redis, or ../gpu
  - sink.yaml
  - server.yaml
# The workers' Deployment and Service select every pod whose app.kubernetes.io/name is embedstream, and a
# Deployment's selector cannot be changed. So the sink and the server have other values for that label.
patches:
  - path: pod.yaml
    target: {kind: Deployment, name: embedstream-(sink|server)}
replacements:
  - source: {kind: Deployment, name: embedstream, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment, name: embedstream-sink}
        fieldPaths: [spec.template.spec.containers.0.image]
      - select: {kind: Deployment, name: embedstream-server}
        fieldPaths: [spec.template.spec.containers.0.image]
