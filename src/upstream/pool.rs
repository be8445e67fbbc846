//! The HTTP/2 connections of one kind to one apiserver.
//!
//! hyper-util's pool never opens a second connection at the stream limit, where a request would
//! wait behind watches that last for an hour. So we count streams ourselves.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Connection, Credentials, SendError};

#[derive(Default)]
pub struct ConnectionPool {
    /// The reference count of each, less the pool's own, is its number of streams.
    connections: Mutex<Vec<Arc<Connection>>>,
    /// Requests that all find the pool full share one new connection.
    dialing: tokio::sync::Mutex<()>,
}

/// The right to one stream on a connection.
pub struct StreamSlot {
    connection: Arc<Connection>,
}

impl StreamSlot {
    pub fn connection(&self) -> &Connection {
        &self.connection
    }
}

impl ConnectionPool {
    /// A stream on a connection that has the current credentials. If all are full, `open` adds one.
    pub async fn slot<F: Future<Output = Result<Connection, SendError>>>(
        &self,
        credentials: impl Fn() -> Arc<Credentials>,
        open: impl FnOnce() -> F,
    ) -> Result<StreamSlot, SendError> {
        if let Some(slot) = self.free_slot(&credentials()) {
            return Ok(slot);
        }
        // Boxed, so that every request's future need not have room for a handshake.
        Box::pin(async {
            let _dialing = self.dialing.lock().await;
            if let Some(slot) = self.free_slot(&credentials()) {
                return Ok(slot);
            }
            let connection = Arc::new(open().await?);
            self.connections.lock().push(connection.clone());
            Ok(StreamSlot { connection })
        })
        .await
    }

    pub fn len(&self) -> usize {
        self.connections.lock().len()
    }

    /// Open streams go on, but no new one joins them.
    pub fn clear(&self) {
        self.connections.lock().clear();
    }

    /// The connection is closing. Its open streams go on.
    pub fn remove(&self, slot: &StreamSlot) {
        self.connections.lock().retain(|connection| !Arc::ptr_eq(connection, &slot.connection));
    }

    /// Closes idle connections, except the first.
    pub fn shrink(&self) {
        let mut is_first = true;
        self.connections.lock().retain(|connection| {
            let is_kept = is_first || Arc::strong_count(connection) > 1;
            is_first = false;
            is_kept
        });
    }

    fn free_slot(&self, credentials: &Arc<Credentials>) -> Option<StreamSlot> {
        let mut connections = self.connections.lock();
        connections.retain(|connection| connection.is_current(credentials));
        let has_room = |connection: &&Arc<Connection>| {
            Arc::strong_count(connection) <= connection.max_streams()
        };
        let connection = connections.iter().find(has_room)?.clone();
        Some(StreamSlot { connection })
    }
}
