//! The memory that one client's requests and responses can make us hold.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

/// Room for a node that starts all its pods at once, each with a large list, or for a controller
/// that has 200 requests upstream.
const RESPONSE_BYTES: u32 = 128 << 20;
/// Two writes of the apiserver's largest size, or thousands of the usual one.
const UPLOAD_BYTES: usize = 8 << 20;
const MAX_WAIT: Duration = Duration::from_secs(10);

/// Its bytes are given back when it is dropped.
pub type Reservation = OwnedSemaphorePermit;

pub struct Buffers {
    responses: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
    /// Held by its one list in the memory that is set aside for that.
    pub(super) one_list: Arc<Semaphore>,
}

impl Default for Buffers {
    fn default() -> Self {
        let bytes = |count| Arc::new(Semaphore::new(count));
        Self {
            responses: bytes(RESPONSE_BYTES as usize),
            uploads: bytes(UPLOAD_BYTES),
            one_list: Arc::new(Semaphore::new(1)),
        }
    }
}

impl Buffers {
    /// Room for all that a response could hold if it were never read. It waits for a while.
    pub async fn for_response(&self, bytes: usize) -> Option<Reservation> {
        let bytes = bytes.min(RESPONSE_BYTES as usize) as u32;
        let room = self.responses.clone().acquire_many_owned(bytes);
        let in_time = timeout(MAX_WAIT, room).await.ok()?;
        in_time.ok()
    }

    /// Whether a forwarded request would find its room without waiting.
    pub fn has_room_for_a_response(&self) -> bool {
        self.responses.available_permits() >= 1 << 20
    }

    pub fn for_upload(&self, bytes: usize) -> Option<Reservation> {
        self.uploads.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }
}
