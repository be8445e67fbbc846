//! What discovery does not say about the resources that kube-apiserver defines itself.

use super::{resource::Resource, schema::Field};

/// A suffix would not do: `gateway.networking.k8s.io` is custom, and `metrics.k8s.io` aggregated.
pub fn is_group(group: &str) -> bool {
    match group.strip_suffix(".k8s.io") {
        None => matches!(group, "" | "apps" | "autoscaling" | "batch" | "policy"),
        Some(name) => matches!(
            name,
            "admissionregistration"
                | "apiextensions"
                | "apiregistration"
                | "authentication"
                | "authorization"
                | "certificates"
                | "coordination"
                | "discovery"
                | "events"
                | "flowcontrol.apiserver"
                | "internal.apiserver"
                | "networking"
                | "node"
                | "rbac.authorization"
                | "resource"
                | "scheduling"
                | "storage"
                | "storagemigration"
        ),
    }
}

/// Whether the apiserver adds annotations to a whole object that it leaves out of its metadata form.
/// They stand for fields of other versions, and the metadata form is made before they are added.
pub fn has_conversion_annotations(resource: &Resource) -> bool {
    matches!(
        (resource.group.as_str(), resource.plural.as_str()),
        ("apps", "daemonsets") | ("autoscaling", "horizontalpodautoscalers")
    )
}

/// The field labels, beyond name and namespace, that some version of the apiserver accepts.
/// The numbers are those of `generated.proto` in kubernetes/api.
pub fn fields(resource: &Resource) -> Vec<Field> {
    let field = |label, numbers: &[u64]| Field::new(label, label, numbers);
    match (resource.group.as_str(), resource.plural.as_str()) {
        ("", "pods") => vec![
            field("spec.nodeName", &[2, 10]),
            Field::new("spec.host", "spec.nodeName", &[2, 10]),
            field("spec.restartPolicy", &[2, 3]),
            field("spec.serviceAccountName", &[2, 8]),
            field("spec.schedulerName", &[2, 19]),
            field("spec.hostNetwork", &[2, 11]).or("false"),
            field("status.phase", &[3, 1]),
            field("status.podIP", &[3, 6]),
            field("status.nominatedNodeName", &[3, 11]),
            // The apiserver accepts this label, and never gives it a value.
            Field::new("status.podIPs", "", &[]),
        ],
        ("", "nodes") => vec![field("spec.unschedulable", &[2, 4]).or("false")],
        ("", "namespaces") => vec![field("status.phase", &[3, 1])],
        ("", "services") => vec![field("spec.clusterIP", &[2, 3]), field("spec.type", &[2, 4])],
        ("", "secrets") => vec![field("type", &[3])],
        ("", "replicationcontrollers") => vec![field("status.replicas", &[3, 1]).or("0")],
        ("batch", "jobs") => {
            vec![Field::new("status.successful", "status.succeeded", &[3, 5]).or("0")]
        }
        ("certificates.k8s.io", "certificatesigningrequests") => {
            vec![field("spec.signerName", &[2, 7])]
        }
        ("resource.k8s.io", "resourceslices") if !resource.version.contains("alpha") => {
            vec![field("spec.nodeName", &[2, 3]), field("spec.driver", &[2, 1])]
        }
        _ => Vec::new(),
    }
}
