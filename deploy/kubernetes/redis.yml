apiVersion: apps/v1
kind: StatefulSet
metadata: { name: mcif-redis }
spec:
  serviceName: mcif-redis
  selector:
    matchLabels: { app: mcif-redis }
  template:
    metadata:
      labels: { app: mcif-redis }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 999, fsGroup: 999 }
      containers:
        - name: redis
          image: redis:7.2-alpine
          args: [redis-server, --appendonly, "yes", --appendfsync, always, --requirepass, $(REDIS_PASSWORD)]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: mcif, key: REDIS_PASSWORD }
          volumeMounts: [{ name: data, mountPath: /data }]
          readinessProbe:
            tcpSocket: { port: 6379 }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 2Gi }
---
apiVersion: v1
kind: Service
metadata: { name: mcif-redis }
spec:
  selector: { app: mcif-redis }
  ports: [{ name: redis, port: 6379 }]
