# Create the Secret llmbench-keys first: see docs/load-testing.md. Without it, no replica starts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llmbench-serve
spec:
  replicas: 2
  # A new replica downloads the model and compiles the engine.
  progressDeadlineSeconds: 1200
  selector:
    matchLabels:
      app.kubernetes.io/name: llmbench-serve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: llmbench-serve
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "23333"
    spec:
      automountServiceAccountToken: false
      # On SIGTERM a replica finishes its open requests.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: serve
          image: llmbench
          imagePullPolicy: IfNotPresent
          args: [serve, --host=0.0.0.0, --port=23333, --threads=$(CPUS), --cache-blocks=2048]
          env:
            - name: LLMBENCH_MODEL
              value: HuggingFaceTB/SmolLM2-135M-Instruct
            - name: LLMBENCH_API_KEYS
              valueFrom:
                secretKeyRef: { name: llmbench-keys, key: server-keys }
            - name: CPUS
              valueFrom:
                resourceFieldRef:
                  resource: limits.cpu
          ports:
            - name: http
              containerPort: 23333
          resources:
            limits:
              cpu: 4
              memory: 4Gi
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Give the Service time to stop routing here before the replica starts to refuse requests.
            preStop:
              sleep: { seconds: 5 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: llmbench-serve
spec:
  selector:
    app.kubernetes.io/name: llmbench-serve
  ports:
    - { name: http, port: 80, targetPort: http }
