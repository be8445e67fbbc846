//! Timing a small request, which shows whether the apiserver is overloaded.

use std::{sync::Arc, time::Duration};

use http::{Method, StatusCode};
use tokio::time::{Instant, timeout};

use crate::{
    limit::{MAX_DELAY, Shedder},
    upstream::OwnClient,
};

/// Like an administrator's request, and unlike `/readyz`, it waits its turn and reads etcd. The chart lets us
/// read it for the client CA. A 403 would do almost as well.
const SMALL_OBJECT: &str =
    "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication?timeout=10s";

/// It never ends.
pub async fn probe_for_overload(shedder: &Arc<Shedder>, own: &OwnClient) {
    loop {
        shedder.handle_probe(delay(own).await);
        shedder.until_probe_is_due().await;
    }
}

async fn delay(own: &OwnClient) -> Option<Duration> {
    let sent = Instant::now();
    match timeout(MAX_DELAY, own.ask(Method::GET, SMALL_OBJECT, None)).await {
        Ok(Ok(answer)) if answer.status == StatusCode::TOO_MANY_REQUESTS => Some(MAX_DELAY),
        Ok(Ok(_)) => Some(sent.elapsed()),
        Ok(Err(_)) => None,
        Err(_) => Some(MAX_DELAY),
    }
}
