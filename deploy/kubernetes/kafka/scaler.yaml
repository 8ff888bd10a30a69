apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: embedstream
spec:
  scaleTargetRef: {name: embedstream}
  minReplicaCount: 1
  maxReplicaCount: 12 # KEDA also stops at the input's partition count
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: # each change pauses the whole group for a rebalance, so make few
        scaleUp: {stabilizationWindowSeconds: 60}
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - type: kafka
      metadata:
        bootstrapServers: BROKER
        topic: INPUT
        consumerGroup: embedstream.OUTPUT
        lagThreshold: "10000" # for each worker: about a minute of its work
        offsetResetPolicy: earliest # where a new group of workers starts
