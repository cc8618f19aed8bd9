apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {name: baton-redis}
spec:
  secretTargetRef:
    - {parameter: password, name: baton, key: redis-password}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: baton-worker-smol}
spec:
  scaleTargetRef: {name: baton-worker-smol}
  minReplicaCount: 0
  maxReplicaCount: 12
  pollingInterval: 2
  cooldownPeriod: 600
  triggers:
    - type: redis-streams
      authenticationRef: {name: baton-redis}
      metadata:
        address: baton-redis.baton.svc:6379
        stream: "baton:{smol}:jobs"
        # Unfinished jobs for each worker. With a consumerGroup, KEDA would count only those that are running.
        streamLength: "16"
