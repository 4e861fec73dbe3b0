apiVersion: v1
kind: Service
metadata:
  name: flodl-controller
spec:
  selector:
    app.kubernetes.io/name: flodl-controller
  ports:
    - name: relays
      port: 1337
      targetPort: relays
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: flodl-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi # for every run's checkpoints
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: flodl-controller
spec:
  replicas: 1
  strategy:
    type: Recreate # only one controller can hold the state folder
  selector:
    matchLabels:
      app.kubernetes.io/name: flodl-controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flodl-controller
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would add variables named FLODL_CONTROLLER_*
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: controller
          image: flodl
          # The world size is the Job's parallelism in ranks.yaml.
          args: [controller, --world-size, "2", --state, /var/lib/flodl]
          env:
            - name: FLODL_SALT_FILE
              value: /etc/flodl/salt
            - name: FLODL_STATUS # probes come from outside the pod
              value: 0.0.0.0:1339
          ports:
            - name: relays
              containerPort: 1337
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
            requests: {cpu: "1", memory: 512Mi}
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
        - name: state
          persistentVolumeClaim:
            claimName: flodl-state
