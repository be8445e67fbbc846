//! When the apiserver last accepted a token of one kind.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync, time::Instant};

use crate::auth::{
    Identity,
    review::{ReviewKind, Reviewer},
};

pub const PRECEDENT_TTL: Duration = Duration::from_secs(10);

/// One that is in use is renewed from this age on, so that nobody waits for it.
const RENEW_AFTER: Duration = Duration::from_secs(7);

#[derive(Default)]
pub struct Precedent {
    /// When that review was asked for.
    accepted_at: Mutex<Option<Instant>>,
    /// Held while a token of this kind is under review.
    reviewing: Arc<sync::Mutex<()>>,
}

impl Precedent {
    pub fn accepted_at(&self) -> Option<Instant> {
        *self.accepted_at.lock()
    }

    pub fn is_younger_than(&self, age: Duration) -> bool {
        self.accepted_at().is_some_and(|at| at.elapsed() < age)
    }

    /// Has this token reviewed, if that is due and no other is. `expected` is who we take it for.
    pub fn renew(
        self: &Arc<Self>,
        reviewer: &Arc<Reviewer>,
        token: &str,
        expected: &Arc<Identity>,
    ) {
        if self.is_younger_than(RENEW_AFTER) {
            return;
        }
        let Ok(turn) = self.reviewing.clone().try_lock_owned() else { return };
        let precedent = self.clone();
        let reviewer = reviewer.clone();
        let token = token.to_owned();
        let expected = expected.clone();
        tokio::spawn(async move {
            let _turn = turn;
            let asked_at = Instant::now();
            // A review that failed is no verdict.
            if let Ok(user) = reviewer.ask_about_token(ReviewKind::KnownToken, &token).await {
                let agrees = user.as_ref() == Some(&expected.user);
                *precedent.accepted_at.lock() = agrees.then_some(asked_at);
            }
        });
    }

    pub async fn until_reviewed(&self) {
        drop(self.reviewing.lock().await);
    }
}
