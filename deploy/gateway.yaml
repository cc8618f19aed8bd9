apiVersion: v1
kind: Service
metadata: {name: baton-gateway}
spec:
  selector: {app: baton-gateway}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: baton-gateway}
spec:
  replicas: 2
  selector:
    matchLabels: {app: baton-gateway}
  template:
    metadata:
      labels: {app: baton-gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would be variables that begin with BATON_.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      terminationGracePeriodSeconds: 75
      containers:
        - name: gateway
          image: baton-api
          args: [api, --host=0.0.0.0, --auth, --models-dir=/models, --shutdown-grace=60, --log-format=json]
          env:
            - name: BATON_REDIS_URL
              valueFrom:
                secretKeyRef: {name: baton, key: redis-url}
          ports: [{name: http, containerPort: 8000}]
          # Not /ready, which fails with no worker: a gateway has to take the request that starts the first.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # Until the Service has stopped sending it new connections.
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          volumeMounts: [{name: models, mountPath: /models}]
      volumes:
        - name: models
          configMap: {name: baton-models}
