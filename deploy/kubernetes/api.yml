apiVersion: apps/v1
kind: Deployment
metadata: { name: mcif-api }
spec:
  replicas: 2
  selector:
    matchLabels: { app: mcif-api }
  template:
    metadata:
      labels: { app: mcif-api }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      volumes:
        - { name: scratch, emptyDir: {} }
        - { name: shared, persistentVolumeClaim: { claimName: mcif-shared } }
      containers:
        - name: api
          image: mcif:cpu
          args: [serve, --workers, "0"]
          envFrom: [{ configMapRef: { name: mcif } }, { secretRef: { name: mcif } }]
          volumeMounts: [{ name: scratch, mountPath: /data }, { name: shared, mountPath: /shared }]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          ports: [{ name: http, containerPort: 8000 }]
          resources:
            requests: { cpu: 250m, memory: 384Mi }
          # Not /readyz, which fails while no worker is running, although uploads can safely be queued then.
          readinessProbe:
            httpGet: { path: /healthz, port: http }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            initialDelaySeconds: 30
            timeoutSeconds: 10
---
apiVersion: v1
kind: Service
metadata: { name: mcif-api }
spec:
  selector: { app: mcif-api }
  ports: [{ name: http, port: 8000 }]
