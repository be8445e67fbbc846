apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kube-levee.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kube-levee.clusterMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- if or .Values.localTokenChecks (get .Values.config "local-token-checks") }}
  - {nonResourceURLs: [/openid/v1/jwks], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  {{- end }}
  {{- $names := list }}
  {{- $wanted := include "kube-levee.wanted" . | fromYaml }}
  {{- range concat $wanted.resources $wanted.onDemand }}
  {{- $names = append $names (splitList ":" . | first) }}
  {{- end }}
  {{- range uniq $names }}
  {{- $parts := splitList "." . }}
  - {apiGroups: [{{ rest $parts | join "." | quote }}], resources: [{{ first $parts | quote }}], verbs: [get, list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "kube-levee.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "kube-levee.name" . }}}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: {{ include "kube-levee.name" . }}}
---
# Lets the proxy read the ConfigMap extension-apiserver-authentication, for the client CA's certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-system
  {{- include "kube-levee.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: {{ include "kube-levee.name" . }}}
---
# Lets the replicas see whether `kube-levee off` has been run.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ .Release.Namespace }}
  name: {{ include "kube-levee.name" . }}-off-switch
  labels:
    {{- include "kube-levee.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ include "kube-levee.name" . }}-off], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: {{ .Release.Namespace }}
  name: {{ include "kube-levee.name" . }}-off-switch
  labels:
    {{- include "kube-levee.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "kube-levee.name" . }}-off-switch}
subjects:
  - {kind: ServiceAccount, namespace: {{ .Release.Namespace }}, name: {{ include "kube-levee.name" . }}}
{{- if .Values.flowSchema.enabled }}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "kube-levee.clusterMetadata" . | nindent 2 }}
spec:
  priorityLevelConfiguration: {name: {{ .Values.flowSchema.priorityLevel }}}
  matchingPrecedence: 500
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {namespace: {{ .Release.Namespace }}, name: {{ include "kube-levee.name" . }}}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
      nonResourceRules:
        - {verbs: ["*"], nonResourceURLs: ["*"]}
{{- end }}
