# A relay with no ranks, which copies each checkpoint and takes over if the controller is lost.
# The ranks' own relays do not stand by, since their disks go with their pods.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: flodl-standby
spec:
  serviceName: flodl-standby # none is needed: the controller tells the relays its address
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: flodl-standby
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi # as much as the controller's
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flodl-standby
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would add variables named FLODL_CONTROLLER_*
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: flodl-controller
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: standby
          image: flodl
          args: [relay, --controller, "flodl-controller:1337", --state, /var/lib/flodl]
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
            - {name: state, mountPath: /var/lib/flodl}
      volumes:
        - name: salt
          secret:
            secretName: flodl-salt
