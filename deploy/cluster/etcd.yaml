apiVersion: v1
kind: Service
metadata:
  name: sparsewire-etcd
spec:
  clusterIP: None
  # No member is ready until it has found another by name.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: sparsewire-etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sparsewire-etcd
  labels: {app.kubernetes.io/name: sparsewire-etcd}
spec:
  replicas: 3
  serviceName: sparsewire-etcd
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: sparsewire-etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sparsewire-etcd}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: sparsewire-etcd}
      containers:
        - name: etcd
          image: registry.k8s.io/etcd:3.6.5-0
          command:
            - etcd
            - --name=$(POD_NAME)
            - --data-dir=/srv/etcd/data
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --advertise-client-urls=http://$(POD_NAME).sparsewire-etcd:2379
            - --initial-advertise-peer-urls=http://$(POD_NAME).sparsewire-etcd:2380
            - --initial-cluster=sparsewire-etcd-0=http://sparsewire-etcd-0.sparsewire-etcd:2380,sparsewire-etcd-1=http://sparsewire-etcd-1.sparsewire-etcd:2380,sparsewire-etcd-2=http://sparsewire-etcd-2.sparsewire-etcd:2380
            - --auto-compaction-retention=10m
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # It fails without a quorum, which a restart would not mend, so there is no liveness probe.
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests: {cpu: 200m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /srv/etcd}
  # The map is of no use once the servers and their rows have been deleted.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sparsewire-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: sparsewire-etcd}
---
# This etcd has no password, so only the servers and its own members may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sparsewire-etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: sparsewire-etcd}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: sparsewire}
      ports: [{port: client}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: sparsewire-etcd}
      ports: [{port: peer}]
