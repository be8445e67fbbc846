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
        Bypass::Lone | Bypass::NoProof => format!("add a rule with `max-age` for {resource}"),
        Bypass::Observe => "set observe=false".into(),
        Bypass::SwitchedOff => "run `kube-levee on`".into(),
        _ => return None,
    })
}
