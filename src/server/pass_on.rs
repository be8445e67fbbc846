//! Passing an enrolled pod's connection on to an apiserver, while this replica is switched off.
//!
//! Such a pod comes through a Service, which sends it to us for as long as we are ready. It asks for a name
//! that the apiservers have too, so their own TLS can go through untouched.

use std::{io, time::Duration};

use rustls::server::Acceptor;
use tokio::{io::copy_bidirectional, net::TcpStream, time::sleep};
use tracing::debug;

use super::{Lifecycle, OffSwitch};
use crate::{tls::relay_link::SERVICE_NAME, upstream::Endpoints};

/// The largest TLS record, with its header.
const MAX_HELLO_BYTES: usize = (16 << 10) + 5;

/// After `on`, connections are cut at random within this time, so that pods return gradually.
const RETURN_TIME: Duration = Duration::from_secs(20);

/// It looks at the first message, and leaves it unread.
pub async fn is_an_enrolled_pod(tcp: &TcpStream) -> io::Result<bool> {
    let mut buffer = vec![0; MAX_HELLO_BYTES];
    loop {
        let length = tcp.peek(&mut buffer).await?;
        let mut acceptor = Acceptor::default();
        let mut unread = &buffer[..length];
        while !unread.is_empty() && acceptor.read_tls(&mut unread)? > 0 {}
        match acceptor.accept() {
            Ok(Some(hello)) => return Ok(hello.client_hello().server_name() == Some(SERVICE_NAME)),
            // A socket does not wake us for more while it holds what we have only looked at.
            Ok(None) if (1..MAX_HELLO_BYTES).contains(&length) => {
                sleep(Duration::from_millis(20)).await
            }
            _ => return Ok(false),
        }
    }
}

pub async fn to_an_apiserver(
    mut pod: TcpStream,
    endpoints: &Endpoints,
    off_switch: &OffSwitch,
    lifecycle: &Lifecycle,
) {
    let mut apiserver = match endpoints.dial_tcp().await {
        Ok(apiserver) => apiserver,
        Err(error) => return debug!(%error, "cannot pass a connection on"),
    };
    let time_to_return = async {
        off_switch.until_on().await;
        sleep(RETURN_TIME.mul_f64(fastrand::f64())).await;
    };
    tokio::select! {
        _ = copy_bidirectional(&mut pod, &mut apiserver) => {}
        () = time_to_return => {}
        () = lifecycle.until_due_to_close() => {}
    }
}
