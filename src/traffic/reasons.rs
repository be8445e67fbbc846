//! Why a request was forwarded and what would absorb it, in an operator's words.

use crate::api::request::Bypass;

pub fn explanation(why: Bypass) -> &'static str {
    match why {
        Bypass::Verb => {
            "a write, discovery, or a GET that few others ask for, which the apiserver answers"
        }
        Bypass::Path => "its path is spelt in an unusual way",
        Bypass::Upgrade => "an exec, a port-forward or a WebSocket",
        Bypass::Parameter => "it has a query parameter that the proxy does not know",
        Bypass::Selector => "it has a selector that the proxy does not know",
        Bypass::Accept => "it asks for a table, YAML or another form that is not cached",
        Bypass::Resource => "the resource is not cached",
        Bypass::Unauthenticated => "its caller is anonymous, or could not be reviewed in time",
        Bypass::Impersonation => "its caller impersonates somebody",
        Bypass::Denied => "its caller is not known to be allowed",
        Bypass::NoMirror => "the proxy may not read the resource, or it does not fit",
        Bypass::Stale => "the cached copy has been out of touch for too long",
        Bypass::Revision => "it starts before the cached history",
        Bypass::Lone => "a consistent list that is cheaper to forward than to prove fresh",
        Bypass::NoProof => "the cached copy could not be proven fresh in time",
        Bypass::Observe => "the proxy only observes",
        Bypass::SwitchedOff => "the proxy is switched off",
    }
}

/// What would have the cache answer such lists and watches. `resource` is as a rule would name it.
pub fn remedy(why: Bypass, resource: &str) -> Option<String> {
    Some(match why {
        Bypass::Resource if resource == "events" || resource.starts_with("events.") => return None,
        Bypass::Resource if resource == "secrets" => return None,
        Bypass::Resource | Bypass::NoMirror => {
            format!("add {resource} to the chart's extraResources, or to --warm")
        }
        Bypass::Lone | Bypass::NoProof if must_be_fresh(resource) => return None,
        Bypass::Lone | Bypass::NoProof => "add a `max-age` rule, if an older list is safe".into(),
        Bypass::Observe => "set observe=false".into(),
        Bypass::SwitchedOff => "run `kube-levee on`".into(),
        _ => return None,
    })
}

/// The explanation and the remedy, for requests whose verb is known too.
pub fn about(why: Bypass, verb: &str, resource: &str) -> (&'static str, Option<String>) {
    let is_never_shared = resource.is_empty() || resource.contains('/') || resource == "secrets";
    match (why, verb) {
        (Bypass::Verb, "get") if is_never_shared => ("such GETs are never shared", None),
        (Bypass::Verb, "get") => {
            let remedy = "add a `get-max-age` rule, if an older answer is safe";
            (
                "few others ask for the same object",
                (!must_be_fresh(resource)).then(|| remedy.into()),
            )
        }
        (Bypass::Verb, "list" | "watch") => (explanation(why), None),
        (Bypass::Verb, _) => ("only the apiserver can write", None),
        _ => (explanation(why), remedy(why, resource)),
    }
}

/// An old answer could give a cluster two leaders, or a pod the wrong address. So we never suggest one.
fn must_be_fresh(resource: &str) -> bool {
    let is_for_addresses =
        resource.ends_with(".projectcalico.org") || resource.ends_with(".cni.cncf.io");
    is_for_addresses || resource == "leases.coordination.k8s.io"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_answer_is_suggested_only_where_it_could_be_safe() {
        for (why, verb, resource, rule) in [
            (Bypass::Verb, "get", "pods", Some("get-max-age")),
            (Bypass::Lone, "list", "pods", Some("max-age")),
            (Bypass::Verb, "get", "leases.coordination.k8s.io", None),
            (Bypass::Verb, "get", "pods/log", None),
            (Bypass::Verb, "patch", "pods", None),
            (Bypass::Lone, "list", "ippools.crd.projectcalico.org", None),
        ] {
            let (_, remedy) = about(why, verb, resource);
            assert_eq!(
                remedy.as_deref().and_then(|text| text.split('`').nth(1)),
                rule,
                "{resource}"
            );
        }
    }
}
