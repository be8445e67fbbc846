//! The relay's real connections: TLS over TCP.

use std::{io, net::SocketAddr, path::Path, sync::Arc};

use anyhow::Result;
use futures_util::future::BoxFuture;
use rustls::{ClientConfig, RootCertStore, client::Resumption, pki_types::ServerName};
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::TlsConnector;

use super::{
    metrics::PeerKind,
    peers::{Destination, Dialer, Secured},
};
use crate::{
    tls::files,
    upstream::{Io, configure_socket},
};

/// Each kind of peer has its own CA, so that neither can pose as the other.
pub struct Sockets {
    to_replicas: ClientConfig,
    to_apiservers: ClientConfig,
}

impl Sockets {
    pub fn new(replica_ca: &Path, cluster_ca: &Path) -> Result<Self> {
        Ok(Self { to_replicas: trusting(replica_ca)?, to_apiservers: trusting(cluster_ca)? })
    }
}

impl Dialer for Sockets {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        port: u16,
    ) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(lookup_host((host, port)).await?.collect()) })
    }

    fn open(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Io>>> {
        Box::pin(async move {
            let tcp = TcpStream::connect(address).await?;
            // An agent's own TCP keepalives end at the relay, so they cannot find a dead peer.
            configure_socket(&tcp)?;
            Ok(Box::new(tcp) as Box<dyn Io>)
        })
    }

    fn handshake<'a>(
        &'a self,
        io: Box<dyn Io>,
        to: &'a Destination,
        protocols: &'a [Vec<u8>],
    ) -> BoxFuture<'a, io::Result<Secured>> {
        Box::pin(async move {
            let mut config = match to.kind {
                PeerKind::Replica => self.to_replicas.clone(),
                PeerKind::Apiserver => self.to_apiservers.clone(),
            };
            config.alpn_protocols = protocols.into();
            let name = ServerName::try_from(to.name.clone()).map_err(io::Error::other)?;
            let tls = TlsConnector::from(Arc::new(config)).connect(name, io).await?;
            let protocol = tls.get_ref().1.alpn_protocol().map(Vec::from);
            Ok(Secured { io: Box::new(tls), protocol })
        })
    }
}

fn trusting(authorities: &Path) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(files::read_certificates(authorities)?);
    let builder = ClientConfig::builder_with_provider(files::provider())
        .with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config)
}
