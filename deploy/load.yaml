# One load, sent by several pods. START_AT must be set for each run: see docs/load-testing.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: llmbench-load
spec:
  completionMode: Indexed
  # These two and SHARDS must be equal.
  completions: 4
  parallelism: 4
  # A shard that fails is not run again, which would be after the others, and does not stop them.
  backoffLimitPerIndex: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: llmbench-load
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: llmbench-load
      containers:
        - name: stress
          image: llmbench
          imagePullPolicy: IfNotPresent
          # The log holds records alone. The shard's report, or its error, becomes the pod's termination message.
          command: [sh, -c, 'exec llmbench "$@" 2>/dev/termination-log', sh]
          args:
            - stress
            - --url=$(URL)
            - --concurrency=$(CONCURRENCY)
            - --num-prompts=$(REQUESTS)
            - --shard=$(SHARD)/$(SHARDS)
            - --start-at=$(START_AT)
            - --records=-
            - --csv=/dev/null
            - --no-save
            - --log-level=warning
          env:
            - { name: URL, value: "http://llmbench-serve" }
            - name: LLMBENCH_API_KEY
              valueFrom:
                secretKeyRef: { name: llmbench-keys, key: load-key }
            # Of all the shards together.
            - { name: CONCURRENCY, value: "64" }
            - { name: REQUESTS, value: "256" }
            - { name: SHARDS, value: "4" }
            - name: SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          # No limit on CPU: a throttled client would add its own pauses to the latencies.
          resources:
            requests:
              cpu: 1
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
