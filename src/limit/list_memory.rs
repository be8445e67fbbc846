//! The memory that the unread lists of all clients together can make us hold.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::timeout};

use super::{Client, Reservation, Shed};

/// The size of each half. It is what one client may hold.
const HALF_BYTES: usize = 128 << 20;

/// A list that can hold no more than this waits for nobody else's.
const SMALL_BYTES: usize = 32 << 10;

const MAX_WAIT: Duration = Duration::from_secs(10);

/// Half of it is only for one list of each client, so that a few who stop reading cannot take it all.
pub struct ListMemory {
    for_any: Arc<Semaphore>,
    for_one_each: Arc<Semaphore>,
}

/// A list's part of its client's memory, and of everybody's. It is given back when this is dropped.
pub struct ListRoom {
    _of_client: Reservation,
    _of_all: Vec<Reservation>,
}

impl Default for ListMemory {
    fn default() -> Self {
        let half = || Arc::new(Semaphore::new(HALF_BYTES));
        Self { for_any: half(), for_one_each: half() }
    }
}

impl ListMemory {
    /// Room for all that a list could hold if it were never read. It waits for a while.
    pub async fn reserve(&self, client: &Client, bytes: usize) -> Result<ListRoom, Shed> {
        let of_client = client.reserve_response(bytes).await?;
        let mut of_all = Vec::new();
        if bytes > SMALL_BYTES {
            // The box keeps this wait out of every small list's future.
            let in_time = Box::pin(timeout(MAX_WAIT, self.take(client, bytes))).await;
            of_all = in_time.ok().flatten().ok_or(Shed::Responses)?;
        }
        Ok(ListRoom { _of_client: of_client, _of_all: of_all })
    }

    async fn take(&self, client: &Client, bytes: usize) -> Option<Vec<Reservation>> {
        let bytes = bytes.min(HALF_BYTES) as u32;
        let as_its_one = async {
            let turn = client.buffers.one_list.clone().acquire_owned().await.ok()?;
            let room = self.for_one_each.clone().acquire_many_owned(bytes).await.ok()?;
            Some(vec![turn, room])
        };
        tokio::select! {
            biased;
            reserved = as_its_one => reserved,
            room = self.for_any.clone().acquire_many_owned(bytes) => Some(vec![room.ok()?]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::{ClientKey, ClientSettings, Clients};

    /// How many lists of a MiB each of these clients gets to leave unread, if each asks for `lists`.
    async fn held(clients: u64, lists: usize) -> Vec<usize> {
        let table = Clients::new(ClientSettings::default());
        let memory = ListMemory::default();
        let mut rooms = Vec::new();
        for number in 0..clients {
            let client = table.get(&Arc::new(ClientKey::unproven(number)));
            let mut own = Vec::new();
            for _ in 0..lists {
                own.extend(memory.reserve(&client, 1 << 20).await);
            }
            rooms.push(own);
        }
        let latecomer = table.get(&Arc::new(ClientKey::unproven(clients)));
        assert!(memory.reserve(&latecomer, SMALL_BYTES).await.is_ok());
        rooms.iter().map(Vec::len).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn all_clients_together_are_bounded_and_a_few_cannot_take_everything() {
        assert_eq!(held(2500, 1).await.iter().sum::<usize>(), 256);
        assert_eq!(held(4, 200).await, [128, 2, 1, 1]);
    }
}
