# Written by tools/render-install from charts/oarlock. Do not edit.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: oarlock-operator
  namespace: "oarlock-system"
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: oarlock-operator
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: oarlock-operator
  namespace: "oarlock-system"
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: 0.1.0
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock-operator:oarlock-system:deployments
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [oarlock.dev]
    resources: [inferencedeployments]
    verbs: [list, watch]
  - apiGroups: [oarlock.dev]
    resources: [inferencedeployments/status, inferencedeployments/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, update]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [get, list, create, update, delete]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock-operator:oarlock-system:nodes
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock:oarlock-system:edit
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [oarlock.dev]
    resources: [inferencedeployments, inferencedeployments/scale]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: oarlock:oarlock-system:view
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [oarlock.dev]
    resources: [inferencedeployments, inferencedeployments/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: oarlock-operator:oarlock-system:deployments
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "oarlock-operator:oarlock-system:deployments"}
subjects:
  - {kind: ServiceAccount, name: oarlock-operator, namespace: "oarlock-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: oarlock-operator:oarlock-system:nodes
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "oarlock-operator:oarlock-system:nodes"}
subjects:
  - {kind: ServiceAccount, name: oarlock-operator, namespace: "oarlock-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: oarlock-operator:oarlock-system:node-leases
  namespace: "kube-node-lease"
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: oarlock-operator:oarlock-system:election
  namespace: "oarlock-system"
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [oarlock-operator]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: oarlock-operator:oarlock-system:node-leases
  namespace: "kube-node-lease"
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "oarlock-operator:oarlock-system:node-leases"}
subjects:
  - {kind: ServiceAccount, name: oarlock-operator, namespace: "oarlock-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: oarlock-operator:oarlock-system:election
  namespace: "oarlock-system"
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "oarlock-operator:oarlock-system:election"}
subjects:
  - {kind: ServiceAccount, name: oarlock-operator, namespace: "oarlock-system"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: oarlock-operator
  namespace: "oarlock-system"
  labels:
    app.kubernetes.io/name: oarlock-operator
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: oarlock-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: oarlock-operator
        app.kubernetes.io/version: 0.1.0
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
            matchLabels:
              app.kubernetes.io/name: oarlock-operator
      containers:
        - name: operator
          image: "oarlock-operator:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - --operator-namespace=$(POD_NAMESPACE)
            - --engine-image=$(ENGINE_IMAGE)
            - --engine-pull-policy=IfNotPresent
            - --log-level=info
            - --log-format=json
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: ENGINE_IMAGE
              value: "oarlock-engine:0.1.0"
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
          resources:
            limits:
              memory: 768Mi
            requests:
              cpu: 100m
              memory: 192Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
