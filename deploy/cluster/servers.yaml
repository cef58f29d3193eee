# Workers ask any ready server for the map. Servers need no names: they find each other in etcd.
apiVersion: v1
kind: Service
metadata:
  name: sparsewire
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: sparsewire}
  ports:
    - {name: data, port: 7070}
    - {name: metrics, port: 9090}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sparsewire
spec:
  replicas: 3
  serviceName: sparsewire
  # No server is ready until --servers have joined, so they cannot start one by one.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: sparsewire}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sparsewire}
    spec:
      # On SIGTERM a server finishes its save, and copies its shards to the others.
      terminationGracePeriodSeconds: 600
      # As process 1, a server would miss a SIGTERM that came while it started.
      shareProcessNamespace: true
      # A Service's variables could be taken for settings, such as SPARSEWIRE_PORT.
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
                  matchLabels: {app.kubernetes.io/name: sparsewire}
      containers:
        - name: server
          image: sparsewire
          command:
            - sparsewire
            - serve
            - --listen=0.0.0.0:7070
            # Not the pod's name: a cached name leads to its last address, and a refusal from
            # there would count as this server's death.
            - --advertise=$(POD_IP):7070
            # A shard's copies go to different nodes.
            - --host=$(NODE_NAME)
            - --metrics=0.0.0.0:9090
            - --etcd=http://sparsewire-etcd-0.sparsewire-etcd:2379,http://sparsewire-etcd-1.sparsewire-etcd:2379,http://sparsewire-etcd-2.sparsewire-etcd:2379
            - --cluster=main
            - --servers=3
            - --replicas=2
            - --threads=2
            - --checkpoint-dir=/srv/checkpoints
            - --save-every=10m
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: SPARSEWIRE_TOKEN
              valueFrom:
                secretKeyRef: {name: sparsewire-token, key: token}
          ports:
            - {name: data, containerPort: 7070}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
            # A stuck server cannot drain.
            terminationGracePeriodSeconds: 10
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
          # Tables get 80% of the memory limit, and nothing goes into /dev/shm. There is no CPU
          # limit, because a throttled server holds up every round.
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: checkpoints, mountPath: /srv/checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: sparsewire-checkpoints}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sparsewire
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: sparsewire}
---
# All servers write to one directory, so this needs a storage class such as NFS or CephFS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sparsewire-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
