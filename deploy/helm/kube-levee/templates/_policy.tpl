{{/*
A ValidatingAdmissionPolicy and its binding. It takes a dict:
  part         the context and a part, as for `kube-levee.partLabels`
  subject      what follows the part in the objects' name
  rule         the requests that the policy judges
  expression   what must be true of them, in CEL
  message      what a caller who is refused reads
  everyone     true if it judges every caller, and not only the part's account
  annotations  those of both objects, if any
*/}}
{{- define "kube-levee.policy" -}}
{{- $root := first .part }}
{{- $account := printf "%s-%s" (include "kube-levee.name" $root) (last .part) }}
{{- $metadata := dict "name" (printf "%s-%s" $account .subject) "labels" (include "kube-levee.partLabels" .part | fromYaml) }}
{{- with .annotations }}
{{- $_ := set $metadata "annotations" . }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {{ merge .rule (dict "apiGroups" (list "") "apiVersions" (list "v1")) | toJson }}
  {{- if not .everyone }}
  matchConditions:
    - name: our-account
      expression: request.userInfo.username == "system:serviceaccount:{{ $root.Release.Namespace }}:{{ $account }}"
  {{- end }}
  validations:
    - reason: Forbidden
      message: {{ quote .message }}
      expression: |-
        {{- trim .expression | nindent 8 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $metadata.name }}
  validationActions: [Deny]
{{- end }}

{{/* Lets a part's account delete only enrolled pods. It takes a dict with `part`, and perhaps `annotations`. */}}
{{- define "kube-levee.podPolicy" -}}
{{- $name := include "kube-levee.name" (first .part) }}
{{- include "kube-levee.policy" (dict "part" .part "annotations" .annotations "subject" "pods"
  "rule" (dict "operations" (list "DELETE") "resources" (list "pods"))
  "expression" (printf `["kube-levee.io/enrolled", "kube-levee.io/enrolled-on-service"].exists(label, oldObject.metadata.?labels[?label].orValue("") == %q)` $name)
  "message" (printf "this account may delete only pods that %s has enrolled" $name)
) }}
{{- end }}

{{- define "kube-levee.isOwnSecret" -}}
{{- $name := include "kube-levee.name" . }}
request.namespace == {{ quote .Release.Namespace }} &&
object.metadata.name in ["{{ $name }}-ca", "{{ $name }}-relay-tls", "{{ $name }}-replica-tls"] &&
object.type == "kubernetes.io/tls"
{{- end }}

{{/*
What it has published stays its own after a preset is dropped, since pods there may still be enrolled. The dry
run is how `doctor` checks the webhook, and an earlier version gives that ConfigMap a generated name.
*/}}
{{- define "kube-levee.isOwnConfigMap" -}}
{{- $name := include "kube-levee.name" . }}
{{- $namespaces := prepend (include "kube-levee.chosenNamespaces" . | fromJsonArray) .Release.Namespace }}
(
  object.metadata.name == "{{ $name }}-relay" &&
  (
    request.namespace in {{ uniq $namespaces | toJson }} ||
    (oldObject != null && oldObject.metadata.?labels[?"kube-levee.io/published"].orValue("") == {{ quote $name }})
  )
) || (
  request.dryRun &&
  request.namespace == {{ quote .Release.Namespace }} &&
  object.metadata.name.startsWith("{{ $name }}-check") &&
  object.metadata.?labels[?"kube-levee.io/webhook-check"].orValue("") == {{ quote $name }}
)
{{- end }}

{{/* Any other type, or an external address, would take traffic that is not meant for it. */}}
{{- define "kube-levee.isOwnService" -}}
object.metadata.name == "{{ include "kube-levee.name" . }}-api" &&
object.spec.type == "ClusterIP" &&
!has(object.spec.externalIPs)
{{- end }}

{{/* A slice belongs to whichever Service its label names. */}}
{{- define "kube-levee.isOwnSlice" -}}
{{- $service := printf "%s-api" (include "kube-levee.name" .) }}
object.metadata.name == "{{ $service }}-fallback" &&
object.metadata.?labels[?"kubernetes.io/service-name"].orValue("") == {{ quote $service }}
{{- end }}

{{/* Without `dyn`, Kubernetes also checks these fields against the Event of events.k8s.io, and warns. */}}
{{- define "kube-levee.isOwnEvent" -}}
object.?reason.orValue("") == "Repaired" &&
dyn(object).?source.?component.orValue("") == "kube-levee-enroll" &&
dyn(object).?reportingComponent.orValue("") in ["", "kube-levee-enroll"] &&
dyn(object).involvedObject.?kind.orValue("") == "Pod"
{{- end }}

{{/* CEL that is true if two objects differ at most in the fields that the third element lists. It also covers fields that Kubernetes adds later. */}}
{{- define "kube-levee.differOnlyIn" -}}
{{- $new := printf "dyn(%s)" (index . 0) }}
{{- $old := printf "dyn(%s)" (index . 1) }}
{{- $free := toJson (index . 2) -}}
{{ $old }}.all(field, field in {{ $free }} || field in {{ $new }}) &&
{{ $new }}.all(field, field in {{ $free }} || (field in {{ $old }} && {{ $new }}[field] == {{ $old }}[field]))
{{- end }}

{{- define "kube-levee.changesOnlyCaBundle" -}}
{{ include "kube-levee.differOnlyIn" (list "object.metadata" "oldObject.metadata" (list "generation" "managedFields" "resourceVersion")) }} &&
object.?webhooks.orValue([]).map(webhook, webhook.name) == oldObject.webhooks.map(webhook, webhook.name) &&
object.webhooks.all(new, oldObject.webhooks.exists(old,
  {{- include "kube-levee.differOnlyIn" (list "new" "old" (list "clientConfig")) | nindent 2 }} &&
  {{- include "kube-levee.differOnlyIn" (list "new.clientConfig" "old.clientConfig" (list "caBundle")) | nindent 2 }}
))
{{- end }}
