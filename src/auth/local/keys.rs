//! The keys with which the apiservers sign tokens.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, ensure};
use arc_swap::ArcSwap;
use http::{Request, StatusCode, header};
use jsonwebtoken::{
    Algorithm, DecodingKey, Validation, decode, decode_header,
    jwk::{Jwk, JwkSet, KeyAlgorithm},
};
use tokio::time::timeout;
use tracing::warn;

use super::claims::Claims;
use crate::{
    http::Body,
    retry::Backoff,
    upstream::{Answer, Health, OwnClient},
};

/// Tokens under a new key are reviewed for up to this long.
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct SigningKeys {
    by_id: ArcSwap<HashMap<String, SigningKey>>,
}

struct SigningKey {
    key: DecodingKey,
    /// It allows only the key's own algorithm, whatever a token's header says.
    validation: Validation,
}

impl SigningKeys {
    /// The id of the key that signed a token, and its claims.
    pub fn verify(&self, token: &str) -> Option<(String, Claims)> {
        let id = decode_header(token).ok()?.kid?;
        let keys = self.by_id.load();
        let SigningKey { key, validation } = keys.get(&id)?;
        Some((id, decode(token, key, validation).ok()?.claims))
    }

    pub fn has(&self, id: &str) -> bool {
        self.by_id.load().contains_key(id)
    }

    /// It never ends.
    pub async fn follow(&self, own: &OwnClient) {
        let mut backoff = Backoff::new(Duration::from_secs(1), REFRESH_INTERVAL);
        let mut has_warned = false;
        loop {
            own.endpoints.until(Health::Up).await;
            match fetch(own).await {
                Ok(keys) => {
                    self.by_id.store(keys.into());
                    has_warned = false;
                    backoff.reset();
                    // An apiserver gets new keys when it restarts.
                    let _ = timeout(REFRESH_INTERVAL, own.endpoints.until(Health::Down)).await;
                }
                // In an outage the keys stay, for the grace that a review would get.
                Err(_) if own.endpoints.health() != Health::Up => {}
                Err(error) => {
                    self.by_id.store(HashMap::new().into());
                    if !std::mem::replace(&mut has_warned, true) {
                        warn!("cannot read /openid/v1/jwks, so every token is reviewed: {error:#}");
                    }
                    backoff.pause().await;
                }
            }
        }
    }
}

async fn fetch(own: &OwnClient) -> Result<HashMap<String, SigningKey>> {
    let request =
        Request::get("/openid/v1/jwks").header(header::ACCEPT, "application/jwk-set+json");
    let request = request.body(Body::empty())?;
    let exchange = async { Answer::read(own.send(request).await?).await };
    let answer = timeout(FETCH_TIMEOUT, exchange).await??;
    ensure!(answer.status == StatusCode::OK, "{}", answer.describe());
    let set: JwkSet = serde_json::from_slice(&answer.body)?;
    Ok(set.keys.iter().filter_map(signing_key).collect())
}

/// `None` for a key of a kind that we do not check, such as P-521.
fn signing_key(jwk: &Jwk) -> Option<(String, SigningKey)> {
    let algorithm = match jwk.common.key_algorithm? {
        KeyAlgorithm::RS256 => Algorithm::RS256,
        KeyAlgorithm::ES256 => Algorithm::ES256,
        KeyAlgorithm::ES384 => Algorithm::ES384,
        _ => return None,
    };
    let mut validation = Validation::new(algorithm);
    // Only the apiserver knows its audiences. They are part of a token's kind.
    validation.validate_aud = false;
    let key = DecodingKey::from_jwk(jwk).ok()?;
    Some((jwk.common.key_id.clone()?, SigningKey { key, validation }))
}
