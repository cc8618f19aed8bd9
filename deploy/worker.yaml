# One of these, and one scaler, for each model. The scaler sets its replicas.
apiVersion: apps/v1
kind: Deployment
metadata: {name: baton-worker-smol}
spec:
  selector:
    matchLabels: {app: baton-worker, model: smol}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: baton-worker, model: smol}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would be variables that begin with BATON_.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      # SIGTERM drains it, within --drain-timeout.
      terminationGracePeriodSeconds: 130
      containers:
        - name: worker
          image: baton-worker
          # Keep --threads equal to the CPU request. With no CPU limit, it would start one for each core of the node.
          args: [worker, smol, --models-dir=/models, --threads=2, --drain-timeout=120, --log-format=json]
          env:
            - name: BATON_REDIS_URL
              valueFrom:
                secretKeyRef: {name: baton, key: redis-url}
            - {name: RAYON_NUM_THREADS, value: "2"}  # The tokeniser's.
          # It needs no liveness probe: a worker that hangs ends itself, and one that has lost Redis must not be ended.
          readinessProbe:
            exec:
              command: [baton, status, --check]
            timeoutSeconds: 10
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}  # For a GPU, add nvidia.com/gpu: 1, and --device=cuda above
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /home/baton/.cache}
      volumes:
        - name: models
          configMap: {name: baton-models}
        - name: cache
          emptyDir: {}
