//! The side that agents talk to: their connections, and the stack that answers their requests.

mod apply_rules;
mod audit;
mod authenticate;
mod call;
mod connection;
mod connections;
mod count;
mod forward;
mod forwarded_watch;
mod lifecycle;
mod limit;
mod listener;
mod loaded_rules;
mod metrics;
mod observer;
mod off_switch;
mod own_writes;
mod pass_on;
mod peer;
mod probe;
mod refusal;
mod rescue;
mod route;
mod route_get;
mod screen;
mod stack;
mod step;
mod streaming_list;
#[cfg(test)]
mod tests;
mod upload;

pub use self::{
    apply_rules::ApplyRules,
    audit::AuditLog,
    authenticate::Authenticate,
    connection::ConnectionServer,
    connections::Connections,
    count::{CountTraffic, tally_of},
    forward::Forwarding,
    lifecycle::{Lifecycle, LifecycleState, StopSignals},
    limit::Limit,
    listener::{accept, bind, bind_shared},
    loaded_rules::LoadedRules,
    metrics::RequestMetrics,
    observer::Observer,
    off_switch::OffSwitch,
    peer::Peer,
    probe::probe_for_overload,
    route::Router,
    route_get::GetRouter,
    screen::Screen,
    stack::{Stack, Steps},
};
