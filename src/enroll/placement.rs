//! Whether a DaemonSet wants a pod on a node. Whatever we do not understand means no. No I/O.

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration,
};

use super::state::NodeState;

pub fn fits(spec: &PodSpec, node: &NodeState) -> bool {
    let mut wanted_labels = spec.node_selector.iter().flatten();
    let has_the_labels = wanted_labels.all(|(key, value)| node.labels.get(key) == Some(value));

    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity
        .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    let meets_the_affinity = required.is_none_or(|required| {
        required.node_selector_terms.iter().any(|term| matches_term(term, node))
    });

    let tolerations = spec.tolerations.as_deref().unwrap_or_default();
    let is_tolerated = |taint: &Taint| {
        taint.effect == "PreferNoSchedule" || tolerations.iter().any(|one| tolerates(one, taint))
    };
    has_the_labels && meets_the_affinity && node.taints.iter().all(is_tolerated)
}

/// The same once the node is neither cordoned nor in trouble, for which a pending pod may wait.
pub fn may_come_to_fit(spec: &PodSpec, node: &NodeState) -> bool {
    let mut recovered = node.clone();
    recovered.taints.retain(|taint| !taint.key.starts_with("node.kubernetes.io/"));
    fits(spec, &recovered)
}

fn matches_term(term: &NodeSelectorTerm, node: &NodeState) -> bool {
    let labels = term.match_expressions.as_deref().unwrap_or_default();
    // The only field that a term can name is the node's name.
    let fields = term.match_fields.as_deref().unwrap_or_default();
    let is_empty = labels.is_empty() && fields.is_empty();
    !is_empty
        && labels.iter().all(|wanted| meets(wanted, node.labels.get(&wanted.key)))
        && fields.iter().all(|wanted| meets(wanted, Some(&node.name)))
}

fn meets(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.contains(value));
    match &*requirement.operator {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        _ => false,
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let is_any_or = |field, wanted: &str| text(field).is_empty() || text(field) == wanted;
    let has_the_value = match &*text(&toleration.operator) {
        "Exists" => true,
        "" | "Equal" => text(&toleration.value) == text(&taint.value),
        _ => false,
    };
    is_any_or(&toleration.key, &taint.key)
        && is_any_or(&toleration.effect, &taint.effect)
        && has_the_value
}
