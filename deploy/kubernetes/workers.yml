# For GPUs, use the image mcif:cuda and add the limit nvidia.com/gpu: 1.
apiVersion: apps/v1
kind: Deployment
metadata: { name: mcif-worker }
spec:
  selector:
    matchLabels: { app: mcif-worker }
  template:
    metadata:
      labels: { app: mcif-worker }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      volumes:
        - { name: scratch, emptyDir: {} }
        - { name: shared, persistentVolumeClaim: { claimName: mcif-shared } }
      containers:
        - name: worker
          image: mcif:cpu
          args: [worker]
          envFrom: [{ configMapRef: { name: mcif } }, { secretRef: { name: mcif } }]
          volumeMounts: [{ name: scratch, mountPath: /data }, { name: shared, mountPath: /shared }]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { memory: 8Gi }
          readinessProbe:
            exec: { command: [mcif, worker, --check] }
            periodSeconds: 30
            timeoutSeconds: 10
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: { name: mcif-worker }
spec:
  scaleTargetRef: { name: mcif-worker }
  minReplicaCount: 1 # workers also queue pushed studies, deliver results and erase expired jobs
  maxReplicaCount: 8
  triggers:
    - type: redis
      metadata:
        address: mcif-redis.mcif.svc:6379
        passwordFromEnv: REDIS_PASSWORD
        listName: rq:queue:mcif
        listLength: "5"
    - type: redis # artifacts of reviews, and viewer images
      metadata:
        address: mcif-redis.mcif.svc:6379
        passwordFromEnv: REDIS_PASSWORD
        listName: rq:queue:mcif-files
        listLength: "5"
