{{- /* RBAC cannot limit `create` to a name or a type, `delete` to a label, or `update` to a field. These policies do. */}}
{{- if (.Values.enroll).enabled }}
{{- $name := include "kube-levee.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $part := list . "enroll" }}

{{- include "kube-levee.policy" (dict "part" $part "subject" "secrets"
  "rule" (dict "operations" (list "CREATE" "UPDATE") "resources" (list "secrets"))
  "expression" (include "kube-levee.isOwnSecret" .)
  "message" "this account may write only its own three Secrets, of type kubernetes.io/tls"
) }}

{{- include "kube-levee.policy" (dict "part" $part "subject" "configmaps"
  "rule" (dict "operations" (list "CREATE" "UPDATE") "resources" (list "configmaps"))
  "expression" (include "kube-levee.isOwnConfigMap" .)
  "message" (printf "this account may write only the ConfigMap %s-relay, in its own and the agents' namespaces" $name)
) }}

{{- include "kube-levee.policy" (dict "part" $part "subject" "webhook"
  "rule" (dict "operations" (list "UPDATE") "apiGroups" (list "admissionregistration.k8s.io") "resources" (list "mutatingwebhookconfigurations"))
  "expression" (include "kube-levee.changesOnlyCaBundle" .)
  "message" "this account may change only the caBundle of its webhooks"
) }}

{{- include "kube-levee.policy" (dict "part" $part "subject" "events"
  "rule" (dict "operations" (list "CREATE") "resources" (list "events"))
  "expression" (include "kube-levee.isOwnEvent" .)
  "message" "this account may record only that kube-levee-enroll has repaired a pod"
) }}

{{- include "kube-levee.policy" (dict "part" $part "subject" "services"
  "rule" (dict "operations" (list "CREATE" "UPDATE") "resources" (list "services"))
  "expression" (include "kube-levee.isOwnService" .)
  "message" (printf "this account may write only the Service %s-api, with a ClusterIP alone" $name)
) }}

{{- include "kube-levee.policy" (dict "part" $part "subject" "slices"
  "rule" (dict "operations" (list "CREATE" "UPDATE") "apiGroups" (list "discovery.k8s.io") "resources" (list "endpointslices"))
  "expression" (include "kube-levee.isOwnSlice" .)
  "message" (printf "this account may write only the EndpointSlice %s-api-fallback, of the Service %s-api" $name $name)
) }}

{{- include "kube-levee.podPolicy" (dict "part" $part) }}

{{- /* Kubernetes itself refuses to delete kube-system. */}}
{{- if ne $namespace "kube-system" }}
{{- include "kube-levee.policy" (dict "part" $part "subject" "namespace" "everyone" true
  "rule" (dict "operations" (list "DELETE") "resources" (list "namespaces") "resourceNames" (list $namespace))
  "expression" "false"
  "message" (printf "enrolled agents reach the apiservers through the relays in this namespace; first run `helm uninstall %s --namespace %s`" .Release.Name $namespace)
) }}
{{- end }}
{{- end }}
