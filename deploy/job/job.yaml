apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # Keep these two and SPARSEWIRE_WORKERS equal.
  completions: 2
  parallelism: 2
  # A lost worker ends the job.
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      # As process 1, Python would ignore SIGTERM.
      shareProcessNamespace: true
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The Service's name resolves only once a server is ready, and a client does not wait for that.
        - name: await-servers
          image: sparsewire
          command:
            - timeout
            - 30m
            - sh
            - -c
            - until sparsewire cluster status sparsewire:7070; do sleep 1; done
          env:
            - name: SPARSEWIRE_TOKEN
              valueFrom:
                secretKeyRef: {name: sparsewire-token, key: token}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: worker
          image: sparsewire
          command: [python, -u, /srv/job/train.py]
          env:
            - {name: SPARSEWIRE_SERVERS, value: "sparsewire:7070"}
            - {name: SPARSEWIRE_WORKERS, value: "2"}
            - name: SPARSEWIRE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: SPARSEWIRE_TOKEN
              valueFrom:
                secretKeyRef: {name: sparsewire-token, key: token}
          resources:
            requests: {cpu: 2, memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: program, mountPath: /srv/job}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: program
          configMap: {name: train}
        # For PyTorch's data loaders, which outgrow the default 64 MB. It counts as memory.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
