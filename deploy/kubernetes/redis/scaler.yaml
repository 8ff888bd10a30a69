apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: embedstream
spec:
  scaleTargetRef: {name: embedstream}
  minReplicaCount: 1
  maxReplicaCount: 12
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {stabilizationWindowSeconds: 60}
        scaleDown: {stabilizationWindowSeconds: 300}
  triggers:
    - type: redis-streams
      name: unread
      metadata:
        address: BROKER
        stream: INPUT
        consumerGroup: embedstream.OUTPUT
        lagCount: "10000" # for each worker: about a minute of its work
        activationLagCount: "0"
    # Lag leaves out entries that were read and not acknowledged, such as those of a dead worker.
    - type: redis-streams
      name: pending
      metadata:
        address: BROKER
        stream: INPUT
        consumerGroup: embedstream.OUTPUT
        pendingEntriesCount: "10000" # above --max-in-flight, or busy workers would call for more of themselves
