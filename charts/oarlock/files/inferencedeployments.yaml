# Generated from operator/oarlock_operator/spec by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencedeployments.oarlock.dev
spec:
  group: oarlock.dev
  names:
    kind: InferenceDeployment
    plural: inferencedeployments
    shortNames:
    - idep
    singular: inferencedeployment
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.model.name
      name: Model
      type: string
    - jsonPath: .status.readyReplicas
      name: Ready
      type: integer
    - jsonPath: .spec.replicas
      name: Desired
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Status
      type: string
    - jsonPath: .status.restarts
      name: Restarts
      type: integer
    - jsonPath: .status.lastFailure
      name: Last Failure
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Serves a model from tensor-parallel groups of pods, behind one
          Service.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: A model, and the tensor-parallel groups that serve it.
            properties:
              engine:
                description: The engine container.
                properties:
                  apiKeySecretRef:
                    description: API key that clients must send. A changed key takes
                      effect without a restart.
                    properties:
                      key:
                        description: Key within the Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                      name:
                        description: Name of a Secret in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    - key
                    type: object
                  args:
                    description: Further flags for `oarlock serve`, one word an item.
                    items:
                      maxLength: 16384
                      type: string
                    maxItems: 128
                    type: array
                    x-kubernetes-validations:
                    - message: 'the operator sets --host, --port, --probe-port, --tensor-parallel-size,
                        -tp, --nnodes, --node-rank, --master-addr, --master-port,
                        --incarnation, --restart-policy, --shutdown-timeout, --recovery-timeout,
                        --unreachable-timeout, --termination-log: use group.size,
                        group.ranksPerPod, recovery and rollout.drainSeconds instead'
                      rule: self.all(a, !(a.split('=', 2)[0].replace('_', '-') in
                        ['--host', '--port', '--probe-port', '--tensor-parallel-size',
                        '-tp', '--nnodes', '--node-rank', '--master-addr', '--master-port',
                        '--incarnation', '--restart-policy', '--shutdown-timeout',
                        '--recovery-timeout', '--unreachable-timeout', '--termination-log']))
                  dtype:
                    default: auto
                    description: Data type of weights and activations.
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                  env:
                    description: Further environment variables of the engine container.
                    items:
                      properties:
                        name:
                          description: Name of the variable.
                          minLength: 1
                          type: string
                        value:
                          description: Its value.
                          type: string
                        valueFrom:
                          description: Source of its value, as in a container's env.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                    type: array
                  image:
                    description: Engine image. If unset, the operator's default when
                      the revision is first rolled out.
                    minLength: 1
                    type: string
                  maxModelLen:
                    description: Most tokens in a prompt and its answer. The model's
                      own limit if unset.
                    minimum: 1
                    type: integer
                  resources:
                    description: Resources of each pod's engine container.
                    properties:
                      limits:
                        description: Most that the container may use.
                        properties:
                          nvidia.com/gpu:
                            description: GPUs in each pod.
                            x-kubernetes-int-or-string: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      requests:
                        description: What the scheduler sets aside for the container.
                        properties:
                          nvidia.com/gpu:
                            description: GPUs in each pod.
                            x-kubernetes-int-or-string: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  tlsSecretName:
                    description: Secret with tls.crt and tls.key for serving HTTPS.
                      A renewal needs no restart.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                type: object
              group:
                description: Shape and placement of each group.
                properties:
                  gang:
                    description: Schedule each group all at once, through a Volcano
                      PodGroup.
                    properties:
                      queue:
                        default: default
                        description: Volcano queue.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      schedulerName:
                        default: volcano
                        description: Name under which the Volcano scheduler runs.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    type: object
                  placementSeconds:
                    default: 300
                    description: How long a half-placed group holds its nodes before
                      it lets go and tries again.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  ranksPerPod:
                    description: Ranks in each pod. If unset, the pod's nvidia.com/gpu
                      limit, or 1 without one.
                    maximum: 64
                    minimum: 1
                    type: integer
                  size:
                    default: 1
                    description: Pods in a group. The tensor-parallel size is size
                      times ranksPerPod.
                    maximum: 64
                    minimum: 1
                    type: integer
                  topologyKey:
                    description: Node label, such as a rack or zone, whose value all
                      pods of a group must share.
                    maxLength: 317
                    minLength: 1
                    type: string
                type: object
              model:
                description: The model and where its weights come from.
                properties:
                  cacheVolumeName:
                    description: Writable volume of podTemplate that keeps hub downloads
                      beyond a pod's life. If unset, each pod downloads into an emptyDir.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  claimName:
                    description: Read the weights from this PersistentVolumeClaim
                      instead of the hub.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  endpoint:
                    description: URL of a hub mirror.
                    maxLength: 1024
                    pattern: ^https?://\S+$
                    type: string
                  name:
                    description: Hub id of the model. Clients ask for this name, or
                      for one of servedNames.
                    maxLength: 256
                    pattern: ^[^-\s]\S*$
                    type: string
                  path:
                    description: Folder of the weights within the claim or volume.
                      Its root if unset.
                    maxLength: 1024
                    type: string
                  revision:
                    description: Hub branch, tag or commit. Name a commit to keep
                      all groups on the same weights.
                    maxLength: 256
                    minLength: 1
                    type: string
                  servedNames:
                    description: Further names that clients may ask for.
                    items:
                      maxLength: 256
                      pattern: ^[^-\s]\S*$
                      type: string
                    maxItems: 32
                    type: array
                  tokenSecretRef:
                    description: Hub access token.
                    properties:
                      key:
                        description: Key within the Secret.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                      name:
                        description: Name of a Secret in this namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    - key
                    type: object
                  volumeName:
                    description: Read the weights from this volume of podTemplate
                      instead of the hub.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
                x-kubernetes-validations:
                - message: set claimName or volumeName, not both
                  rule: '!(has(self.claimName) && has(self.volumeName))'
                - message: 'path is a folder on a volume: set claimName or volumeName
                    too'
                  rule: '!has(self.path) || has(self.claimName) || has(self.volumeName)'
                - message: 'path must stay within the volume: remove ''..'''
                  rule: '!has(self.path) || !(''..'' in self.path.split(''/''))'
                - message: 'revision, endpoint, tokenSecretRef and cacheVolumeName
                    are for weights from the hub: remove them, or remove claimName
                    and volumeName'
                  rule: '!(has(self.claimName) || has(self.volumeName)) || !(has(self.revision)
                    || has(self.endpoint) || has(self.tokenSecretRef) || has(self.cacheVolumeName))'
              network:
                description: Who reaches the API, and through what.
                properties:
                  apiFrom:
                    description: NetworkPolicy peers that may reach the API port.
                      Anyone if unset; nobody if empty.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  inferencePool:
                    description: Create a Gateway API InferencePool, named as this
                      resource, of the serving leaders.
                    properties:
                      endpointPickerName:
                        description: Service of the pool's endpoint picker.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      endpointPickerPort:
                        default: 9002
                        description: Port of that Service.
                        maximum: 65535
                        minimum: 1
                        type: integer
                      failureMode:
                        default: FailOpen
                        description: Whether the gateway goes on routing while the
                          picker is down.
                        enum:
                        - FailOpen
                        - FailClose
                        type: string
                    required:
                    - endpointPickerName
                    type: object
                type: object
              podTemplate:
                description: 'Pod metadata and spec, merged over the generated pod
                  as Kubernetes merges: containers, volumes and env by name. The engine''s
                  container is named `engine`.'
                type: object
                x-kubernetes-preserve-unknown-fields: true
              recovery:
                description: How failures are detected and healed.
                properties:
                  avoidNodeSeconds:
                    default: 600
                    description: How long new pods keep off a node that was lost,
                      or had three failures in this time.
                    maximum: 86400
                    minimum: 0
                    type: integer
                  frozenSeconds:
                    default: 3
                    description: A rank with no beat and no CPU time for this long
                      is Frozen.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  maxBackoffSeconds:
                    default: 300
                    description: Longest wait before a group that keeps failing is
                      recreated.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  nodeLostSeconds:
                    default: 20
                    description: A silent pod that no peer can speak for is lost when
                      its node's Lease has stood still for this long. Kubelets renew
                      every 10 seconds.
                    maximum: 86400
                    minimum: 15
                    type: integer
                  recoverySeconds:
                    default: 120
                    description: How long requests wait for a recovery, and how long
                      a restart in place may take.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  rendezvousSeconds:
                    default: 300
                    description: How long members may take to find each other once
                      all their pods run.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  restartPolicy:
                    default: InPlace
                    description: InPlace restarts ranks within their pods and replaces
                      single workers, so streams go on. RecreateGroup replaces every
                      pod of the group at any failure.
                    enum:
                    - InPlace
                    - RecreateGroup
                    type: string
                  stalledSeconds:
                    default: 10
                    description: A step that no rank advances for this long is Stalled.
                      Slow steps stretch it.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  unreachableSeconds:
                    default: 3
                    description: A pod that its peers do not hear for this long is
                      Unreachable, and is lost once the operator has not reached it
                      for as long.
                    maximum: 86400
                    minimum: 1
                    type: integer
                type: object
              replicas:
                default: 1
                description: Number of groups. Each serves the whole model.
                maximum: 500
                minimum: 0
                type: integer
              rollout:
                description: How groups are replaced and drained.
                properties:
                  drainSeconds:
                    default: 600
                    description: How long a group that is going away may take to finish
                      its answers.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  maxSurge:
                    default: 1
                    description: 'Groups above replicas during a rollout: a number,
                      or a percentage rounded up.'
                    minimum: 0
                    pattern: ^(100|[1-9]?[0-9])%$
                    x-kubernetes-int-or-string: true
                  maxUnavailable:
                    default: 0
                    description: 'Groups below replicas during a rollout: a number,
                      or a percentage rounded down.'
                    minimum: 0
                    pattern: ^(100|[1-9]?[0-9])%$
                    x-kubernetes-int-or-string: true
                  nodeDrainSeconds:
                    default: 300
                    description: How long a group on a cordoned node waits for room
                      elsewhere before it drains anyway.
                    maximum: 86400
                    minimum: 0
                    type: integer
                  partition:
                    default: 0
                    description: Groups that stay on the previous revision. The others
                      are the canaries.
                    minimum: 0
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: 'maxSurge and maxUnavailable cannot both be 0: no group
                    could be replaced'
                  rule: '!(string(self.maxSurge) in [''0'', ''0%''] && string(self.maxUnavailable)
                    in [''0'', ''0%''])'
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: 'group.ranksPerPod must equal the nvidia.com/gpu limit, or
                GPUs would sit idle or be shared: remove ranksPerPod to follow the
                limit'
              rule: '!has(self.group) || !has(self.group.ranksPerPod) || !has(self.engine)
                || !has(self.engine.resources) || !has(self.engine.resources.limits)
                || !has(self.engine.resources.limits.nvidia__dot__com__slash__gpu)
                || int(self.engine.resources.limits.nvidia__dot__com__slash__gpu)
                in [0, self.group.ranksPerPod]'
            - message: replicas times group.size must be at most 4000
              rule: '!has(self.group) || self.replicas * self.group.size <= 4000'
          status:
            default:
              observedGeneration: 0
            description: What the operator last saw and decided.
            properties:
              avoidedNodes:
                description: Nodes that new pods keep off.
                items:
                  properties:
                    name:
                      description: Name of the node.
                      type: string
                    reason:
                      description: Why it is avoided.
                      enum:
                      - NodeLost
                      - RepeatedFailures
                      type: string
                    until:
                      description: When new pods may use it again.
                      format: date-time
                      type: string
                  required:
                  - name
                  - until
                  - reason
                  type: object
                type: array
              conditions:
                description: Conditions, following kstatus.
                items:
                  properties:
                    lastTransitionTime:
                      description: When status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause and the next step.
                      type: string
                    observedGeneration:
                      description: The generation that it describes.
                      type: integer
                    reason:
                      description: Why, in one word.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    type:
                      description: Ready, Reconciling, Degraded or Stalled.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              currentRevision:
                description: The revision that last served alone. rollout.partition
                  keeps groups on it.
                type: string
              failures:
                description: The last 20 failures, oldest first.
                items:
                  properties:
                    device:
                      description: Its device.
                      type: string
                    group:
                      description: Index of the group.
                      type: integer
                    message:
                      description: What happened.
                      type: string
                    node:
                      description: Its node.
                      type: string
                    pod:
                      description: Its pod.
                      type: string
                    rank:
                      description: The rank at fault, or the first rank of the pod
                        at fault.
                      type: integer
                    reason:
                      description: Exited, Raised, Frozen, Stalled, Unreachable, PodLost,
                        NodeLost, OutOfMemory, RendezvousTimeout, RecoveryTimeout
                        or StartRefused.
                      type: string
                    recoverySeconds:
                      description: Time from detection until the group was whole and
                        ready again.
                      type: number
                    remedy:
                      description: What was done about it.
                      enum:
                      - RestartInPlace
                      - ReplacePod
                      - RecreateGroup
                      type: string
                    time:
                      description: When it was detected.
                      format: date-time
                      type: string
                    traceback:
                      description: Tail of the rank's traceback. Kept in status.failures
                        only.
                      type: string
                  required:
                  - time
                  - group
                  - reason
                  - message
                  - remedy
                  type: object
                type: array
              groups:
                description: Every group, by index.
                items:
                  properties:
                    backoffLevel:
                      description: Recreations since it was last stable. Each doubles
                        the wait before the next.
                      type: integer
                    born:
                      description: The incarnation with which the group began.
                      type: integer
                    hasServed:
                      description: Whether it has ever been ready.
                      type: boolean
                    index:
                      description: Value of the label oarlock.dev/group. A new group
                        takes the lowest free index.
                      type: integer
                    lastFailure:
                      description: Its most recent failure.
                      properties:
                        device:
                          description: Its device.
                          type: string
                        group:
                          description: Index of the group.
                          type: integer
                        message:
                          description: What happened.
                          type: string
                        node:
                          description: Its node.
                          type: string
                        pod:
                          description: Its pod.
                          type: string
                        rank:
                          description: The rank at fault, or the first rank of the
                            pod at fault.
                          type: integer
                        reason:
                          description: Exited, Raised, Frozen, Stalled, Unreachable,
                            PodLost, NodeLost, OutOfMemory, RendezvousTimeout, RecoveryTimeout
                            or StartRefused.
                          type: string
                        recoverySeconds:
                          description: Time from detection until the group was whole
                            and ready again.
                          type: number
                        remedy:
                          description: What was done about it.
                          enum:
                          - RestartInPlace
                          - ReplacePod
                          - RecreateGroup
                          type: string
                        time:
                          description: When it was detected.
                          format: date-time
                          type: string
                        traceback:
                          description: Tail of the rank's traceback. Kept in status.failures
                            only.
                          type: string
                      required:
                      - time
                      - group
                      - reason
                      - message
                      - remedy
                      type: object
                    members:
                      description: Its pods, leader first. Empty while it waits to
                        be recreated.
                      items:
                        properties:
                          incarnation:
                            description: Rises with each pod in this place. The leader
                              fences lower ones out.
                            type: integer
                          node:
                            description: Node of the pod.
                            type: string
                          pod:
                            description: Name of the pod.
                            type: string
                          stage:
                            description: The furthest that the pod has been seen to
                              get.
                            enum:
                            - Planned
                            - Created
                            - Served
                            type: string
                        required:
                        - pod
                        - incarnation
                        type: object
                      type: array
                    message:
                      description: What it waits for, and what to do.
                      type: string
                    movingSince:
                      description: When a replacement was started because one of its
                        nodes is cordoned.
                      format: date-time
                      type: string
                    phase:
                      description: Where the group stands.
                      enum:
                      - Pending
                      - Starting
                      - Ready
                      - Recovering
                      - Backoff
                      - Stalled
                      - Draining
                      type: string
                    reason:
                      description: Why it is not simply ready, in one word.
                      type: string
                    replaces:
                      description: The group on a cordoned node that this one is to
                        take over from.
                      type: integer
                    reportedUntil:
                      description: Time, on the leader's clock, of the last failure
                        taken from its reports.
                      type: number
                    restarts:
                      description: Failures that restarted its ranks, in place or
                        in new pods.
                      type: integer
                    retryAt:
                      description: When it will be recreated.
                      format: date-time
                      type: string
                    revision:
                      description: The ControllerRevision that its pods are made from.
                      type: string
                    since:
                      description: When it entered this phase.
                      format: date-time
                      type: string
                  required:
                  - index
                  - phase
                  - since
                  - revision
                  - born
                  type: object
                type: array
              incarnation:
                description: The last incarnation given to a pod.
                type: integer
              lastFailure:
                description: The most recent failure, in a few words.
                type: string
              observedGeneration:
                description: The generation that this status describes.
                type: integer
              readyReplicas:
                description: Groups that are ready.
                type: integer
              replicas:
                description: Groups that exist and are not draining.
                type: integer
              restarts:
                description: Restarts of all groups, past ones included.
                type: integer
              selector:
                description: Label selector of the serving leaders, for autoscalers.
                type: string
              updateRevision:
                description: The revision of the present spec.
                type: string
              updatedReplicas:
                description: Groups at updateRevision.
                type: integer
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: 'the name must have at most 48 characters: pod names extend it'
          rule: size(self.metadata.name) <= 48
        - message: 'the name must start with a letter and have no dots: it also names
            a Service'
          rule: self.metadata.name.matches('^[a-z][-a-z0-9]*$')
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
