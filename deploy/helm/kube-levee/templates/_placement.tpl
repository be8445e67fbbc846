{{/* A map of node labels, as JSON. `--set KEY=null` is how a label is taken out again, and Helm passes the null on. */}}
{{- define "kube-levee.nodeLabels" -}}
{{- $labels := dict }}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $labels $key (toString $value) }}
{{- end }}
{{- end }}
{{- toJson $labels }}
{{- end }}

{{/* A selector of the Linux nodes that have the given labels, as JSON. */}}
{{- define "kube-levee.linuxNodeSelector" -}}
{{- merge (include "kube-levee.nodeLabels" . | fromJson) (dict "kubernetes.io/os" "linux") | toJson }}
{{- end }}

{{/* The given affinity, as JSON. Unless it requires certain nodes itself, it keeps off virtual nodes, which have no host network. */}}
{{- define "kube-levee.affinity" -}}
{{- $expressions := list
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet"))
}}
{{- $required := dict "nodeSelectorTerms" (list (dict "matchExpressions" $expressions)) }}
{{- $realNodes := dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" $required) }}
{{- mergeOverwrite $realNodes (. | default dict) | toJson }}
{{- end }}

{{/*
The taints of nodes that have no network yet, and of nodes that are set aside for the cluster's own pods.
It takes the seconds for which a pod stays on a node that is not ready, or 0 for no limit.
*/}}
{{- define "kube-levee.systemTolerations" -}}
- {operator: Exists, key: node.kubernetes.io/not-ready, effect: NoSchedule}
- {operator: Exists, key: node.kubernetes.io/not-ready, effect: NoExecute{{ with . }}, tolerationSeconds: {{ . }}{{ end }}}
- {operator: Exists, key: node.kubernetes.io/network-unavailable}
- {operator: Exists, key: node.cloudprovider.kubernetes.io/uninitialized}
- {operator: Exists, key: node.cilium.io/agent-not-ready}
- {operator: Exists, key: node-role.kubernetes.io/control-plane}
- {operator: Exists, key: CriticalAddonsOnly}
{{- end }}

{{/*
Where a replica may run, less its affinity. `helm upgrade --reuse-values` brings back an earlier chart's
defaults. Those lack some values, or have tolerations that send a replica back to a node that is being drained.
*/}}
{{- define "kube-levee.replicaPlacement" -}}
{{- $earlierDefault := list
  (dict "operator" "Exists" "effect" "NoSchedule")
  (dict "operator" "Exists" "effect" "NoExecute")
  (dict "operator" "Exists" "key" "CriticalAddonsOnly")
}}
{{- $tolerations := .Values.tolerations }}
{{- if or (not (hasKey .Values "tolerations")) (eq (toJson $tolerations) (toJson $earlierDefault)) }}
{{- $tolerations = include "kube-levee.systemTolerations" 0 | fromYamlArray }}
{{- end -}}
priorityClassName: {{ hasKey .Values "priorityClassName" | ternary .Values.priorityClassName "system-cluster-critical" | quote }}
nodeSelector: {{ include "kube-levee.nodeLabels" .Values.nodeSelector }}
tolerations: {{ toJson $tolerations }}
{{- end }}
