{{- $operator := .Values.operator -}}
apiVersion: apps/v1
kind: Deployment
{{ include "oarlock.metadata" (list . "oarlock-operator" dict) }}
spec:
  replicas: {{ $operator.replicas }}
  selector:
    matchLabels: {{- include "oarlock.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "oarlock.labels" . | fromYaml) $operator.podLabels | toYaml | nindent 8 }}
      {{- with $operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: oarlock-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # The standby is of use only if it does not go down with the other's node.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "oarlock.selector" . | nindent 14 }}
      {{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $operator $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "oarlock.image" (list . $operator.image) | quote }}
          imagePullPolicy: {{ $operator.image.pullPolicy }}
          args:
            - --operator-namespace=$(POD_NAMESPACE)
            - --engine-image=$(ENGINE_IMAGE)
            - --engine-pull-policy={{ .Values.engine.image.pullPolicy }}
            - --log-level={{ $operator.logLevel }}
            - --log-format={{ $operator.logFormat }}
            {{- range .Values.imagePullSecrets }}
            - --engine-pull-secret={{ . }}
            {{- end }}
            {{- with .Values.engine.caBundleConfigMap }}
            - --engine-ca-configmap={{ . }}
            {{- end }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: ENGINE_IMAGE
              value: {{ include "oarlock.image" (list . .Values.engine.image) | quote }}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml $operator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "oarlock.metadata" (list . "oarlock-operator" dict) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "oarlock.selector" . | nindent 6 }}
