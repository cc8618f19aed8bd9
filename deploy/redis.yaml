apiVersion: v1
kind: Service
metadata: {name: baton-redis}
spec:
  selector: {app: baton-redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: baton-redis}
spec:
  serviceName: baton-redis
  selector:
    matchLabels: {app: baton-redis}
  template:
    metadata:
      labels: {app: baton-redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: redis
          image: redis:8
          args: [--requirepass, $(REDISCLI_AUTH), --appendonly, "yes", --maxmemory, 1gb, --maxmemory-policy, noeviction]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: baton, key: redis-password}
          readinessProbe:
            exec:
              command: [redis-cli, -e, ping]
          livenessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
