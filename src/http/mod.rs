//! HTTP that knows nothing of Kubernetes: bodies, one task per connection, and write batching.

mod batched_tls;
mod body;
mod connection_tasks;
mod server;
pub mod simple;
mod stall;

pub use self::{
    body::{Body, BodyError},
    connection_tasks::ConnectionTasks,
    server::{IDLE_TIMEOUT, ServerConnection},
    stall::{Stall, StallDetector},
};
