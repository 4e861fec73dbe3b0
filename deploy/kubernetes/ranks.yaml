# Each pod is a host, with one rank and its relay. Needs Kubernetes 1.29 or later.
apiVersion: batch/v1
kind: Job
metadata:
  name: flodl-ranks
spec:
  # The controller's --world-size. With no `completions`, no pod is started once one has finished.
  parallelism: 2
  backoffLimit: 100 # past it the healthy ranks are ended too
  podFailurePolicy: # a rank that is evicted is replaced, and that counts as no failure
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {containerName: rank, operator: In, values: [143]}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flodl-ranks
    spec:
      restartPolicy: Never # the Job starts another pod
      terminationGracePeriodSeconds: 120 # to finish the window and upload a checkpoint
      automountServiceAccountToken: false
      enableServiceLinks: false # they would add variables named FLODL_CONTROLLER_*
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: relay
          # This makes it a sidecar: it is stopped after the rank, and does not keep the Job open.
          restartPolicy: Always
          image: flodl
          args: [relay, --controller, "flodl-controller:1337"] # its name is the pod's
          env:
            - name: FLODL_SALT_FILE
              value: /etc/flodl/salt
            - name: FLODL_STATUS # probes come from outside the pod
              value: 0.0.0.0:1339
          ports:
            - name: status
              containerPort: 1339
          startupProbe:
            httpGet: {path: /healthz, port: 1339}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 1339}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: salt, mountPath: /etc/flodl, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: rank
          image: flodl-rank
          command: [python, train_lm.py]
          env:
            - name: FLODL_SALT_FILE
              value: /etc/flodl/salt
            - name: FLODL_RELAY
              value: 127.0.0.1:1341
            - name: FLODL_RUN # a finished run's name cannot be used again
              value: default
            - name: FLODL_SIGTERM_STATUS # with 0, the Job would take an evicted rank as done
              value: "143"
            - name: OMP_NUM_THREADS # torch would start a thread for each of the node's cores
              value: "1"
          resources:
            requests: {cpu: "1", memory: 2Gi}
            # limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: salt, mountPath: /etc/flodl, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: salt
          secret:
            secretName: flodl-salt
        - name: shm # 12 MiB and the largest result, and what a DataLoader's workers take
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: tmp
          emptyDir: {}
