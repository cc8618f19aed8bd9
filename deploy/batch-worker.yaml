apiVersion: apps/v1
kind: Deployment
metadata: {name: baton-batch-worker}
spec:
  selector:
    matchLabels: {app: baton-batch-worker}
  template:
    metadata:
      labels: {app: baton-batch-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would be variables that begin with BATON_.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: batch-worker
          image: baton-api
          args: [batch-worker, --models-dir=/models, --log-format=json]
          env:
            - name: BATON_REDIS_URL
              valueFrom:
                secretKeyRef: {name: baton, key: redis-url}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          volumeMounts: [{name: models, mountPath: /models}]
      volumes:
        - name: models
          configMap: {name: baton-models}
