# Teaches Argo CD the health of an InferenceDeployment:
#   kubectl patch configmap argocd-cm -n argocd --patch-file examples/argocd/health.yaml
data:
  resource.customizations.health.oarlock.dev_InferenceDeployment: |
    local status = obj.status or {}
    if (status.observedGeneration or 0) < (obj.metadata.generation or 1) then
      return {status = "Progressing", message = "Waiting for the operator to see this spec"}
    end
    local holds = {}
    local message = "Waiting for the operator's first report"
    for _, condition in ipairs(status.conditions or {}) do
      if condition.status == "True" then holds[condition.type] = condition end
      if condition.type == "Ready" then message = condition.message end
    end
    if holds.Stalled then
      return {status = "Degraded", message = holds.Stalled.message}
    elseif holds.Degraded then
      return {status = "Degraded", message = holds.Degraded.message}
    elseif holds.Reconciling then
      return {status = "Progressing", message = holds.Reconciling.message}
    elseif holds.Ready then
      return {status = "Healthy", message = message}
    end
    return {status = "Progressing", message = message}
