# Persistent storage for keys, models and certificates, shared by all pods. It contains no patient data.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: mcif-shared }
spec:
  # Name a storageClassName that offers this mode, such as NFS, CephFS or EFS, if the default class does not.
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 5Gi }
