//! The side that agents talk to: their connections, and the stack that answers their requests.

mod apply_rules;
mod audit;
mod authenticate;
mod call;
mod connection;
mod connections;
mod forward;
mod forwarded_watch;
mod lifecycle;
mod limit;
mod listener;
mod metrics;
mod own_writes;
mod peer;
mod read_stats;
mod refusal;
mod rescue;
mod route;
mod screen;
mod stack;
mod step;
#[cfg(test)]
mod tests;
mod upload;

#[cfg(test)]
pub use self::peer::Peer;
pub use self::{
    apply_rules::ApplyRules,
    audit::AuditLog,
    authenticate::Authenticate,
    connection::ConnectionServer,
    connections::Connections,
    forward::Forwarding,
    lifecycle::{Lifecycle, LifecycleState, StopSignals},
    limit::Limit,
    listener::{accept, bind, bind_shared},
    metrics::RequestMetrics,
    read_stats::ReadStats,
    route::Router,
    screen::Screen,
    stack::{Stack, Steps},
};
