//! TCP and TLS to one apiserver.

use std::{fmt, io, net::SocketAddr, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::client::legacy::connect::{
    HttpConnector,
    proxy::{SocksV5, Tunnel},
};
use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tower::{BoxError, ServiceExt};

use super::{ConnectionKind, Credentials, SendError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The part of that which all the addresses of a name may take. The rest is for TLS.
const TCP_TIMEOUT: Duration = Duration::from_secs(8);
const KEEPALIVE: Duration = Duration::from_secs(30);

/// rustls asks the socket for 4 KiB at a time.
const READ_BUFFER: usize = 32 << 10;

/// How bytes reach an apiserver. Tests put a scripted apiserver in place of [`TlsOverTcp`].
pub trait Network: Send + Sync {
    fn connect<'a>(
        &'a self,
        route: &'a Route,
        offer_http2: bool,
    ) -> BoxFuture<'a, Result<Transport, SendError>>;
}

pub struct Transport {
    pub io: Box<dyn Io>,
    pub is_http2: bool,
}

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Everything needed to open a connection: where to, as whom, and over what.
#[derive(Clone)]
pub struct Route {
    pub network: Arc<dyn Network>,
    pub target: Target,
    pub credentials: Arc<Credentials>,
    pub kind: ConnectionKind,
}

impl Route {
    pub async fn connect(&self, offer_http2: bool) -> Result<Transport, SendError> {
        self.network.connect(self, offer_http2).await
    }
}

pub struct TlsOverTcp;

impl Network for TlsOverTcp {
    fn connect<'a>(
        &'a self,
        route: &'a Route,
        offer_http2: bool,
    ) -> BoxFuture<'a, Result<Transport, SendError>> {
        let Route { target, credentials, kind, .. } = route;
        Box::pin(async move {
            // An HTTP/1.1 connection gets no buffer: it carries one request, and there may be thousands.
            if !offer_http2 {
                let tls = target.dial(credentials, *kind, &["http/1.1"]).await?;
                return Ok(Transport { io: Box::new(tls), is_http2: false });
            }
            let buffered = |tcp| BufReader::with_capacity(READ_BUFFER, tcp);
            let tls = target.dial_over(credentials, *kind, &["h2", "http/1.1"], buffered).await?;
            let (_, session) = tls.get_ref();
            let is_http2 = session.alpn_protocol() == Some(b"h2");
            Ok(Transport { io: Box::new(tls), is_http2 })
        })
    }
}

/// One apiserver: a URL, and which of its name's addresses to dial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub url: Uri,
    /// `None` leaves the name to be resolved when it is dialled.
    pub address: Option<SocketAddr>,
}

impl Target {
    pub fn new(url: Uri) -> Self {
        Self { url, address: None }
    }

    pub fn host_and_port(&self) -> (&str, u16) {
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']);
        (host, self.url.port_u16().unwrap_or(443))
    }

    pub async fn dial(
        &self,
        credentials: &Credentials,
        kind: ConnectionKind,
        alpn: &[&str],
    ) -> Result<TlsStream<TcpStream>, SendError> {
        self.dial_over(credentials, kind, alpn, |tcp| tcp).await
    }

    /// A connection without TLS, for a caller who brings its own.
    pub(super) async fn dial_tcp(&self, credentials: &Credentials) -> Result<TcpStream, SendError> {
        match timeout(CONNECT_TIMEOUT, self.open_socket(credentials)).await {
            Ok(connected) => connected.map_err(|error| SendError::from_dialing(&*error)),
            Err(_) => Err(SendError::NotSent("connecting timed out".into())),
        }
    }

    async fn open_socket(&self, credentials: &Credentials) -> Result<TcpStream, BoxError> {
        let tcp = match (&credentials.proxy, self.address) {
            (Some(proxy), _) => through(proxy, self.url.clone()).await?,
            (None, Some(address)) => TcpStream::connect(address).await?,
            (None, None) => connector().oneshot(self.url.clone()).await?.into_inner(),
        };
        configure_socket(&tcp)?;
        Ok(tcp)
    }

    /// TLS runs over whatever `wrap` makes of the socket.
    async fn dial_over<T: Io>(
        &self,
        credentials: &Credentials,
        kind: ConnectionKind,
        alpn: &[&str],
        wrap: impl FnOnce(TcpStream) -> T,
    ) -> Result<TlsStream<T>, SendError> {
        let connect = async {
            let (host, _) = self.host_and_port();
            let tcp = self.open_socket(credentials).await?;
            let mut tls = credentials.tls(kind).clone();
            tls.alpn_protocols = alpn.iter().map(|name| name.as_bytes().into()).collect();
            let name = match &credentials.server_name {
                Some(name) => name.clone(),
                None => ServerName::try_from(host.to_owned())?,
            };
            Ok::<_, BoxError>(TlsConnector::from(Arc::new(tls)).connect(name, wrap(tcp)).await?)
        };
        match timeout(CONNECT_TIMEOUT, connect).await {
            Ok(connected) => connected.map_err(|error| SendError::from_dialing(&*error)),
            Err(_) => Err(SendError::NotSent("connecting timed out".into())),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.url.to_string().trim_end_matches('/'))?;
        let (host, _) = self.host_and_port();
        match self.address.map(|address| address.ip().to_string()) {
            Some(ip) if ip != host => write!(f, " ({ip})"),
            _ => Ok(()),
        }
    }
}

/// HTTP/1.1 and tunnels have no pings, so the kernel must find a dead peer.
pub fn configure_socket(tcp: &TcpStream) -> io::Result<()> {
    tcp.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 6);
    SockRef::from(tcp).set_tcp_keepalive(&keepalive)
}

/// It gives each address of a name its share of the time, so one that drops packets cannot hide the rest.
fn connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_connect_timeout(Some(TCP_TIMEOUT));
    connector
}

/// The user and the password in a URL.
fn login_of(proxy: &Uri) -> Option<(String, String)> {
    let (login, _) = proxy.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = login.split_once(':')?;
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some((decode(user), decode(password)))
}

/// Connects by way of the kubeconfig's `proxy-url`.
async fn through(proxy: &Uri, destination: Uri) -> Result<TcpStream, BoxError> {
    let direct = connector();
    let login = login_of(proxy);
    let stream = if proxy.scheme_str() == Some("socks5") {
        let mut socks = SocksV5::new(proxy.clone(), direct);
        if let Some((user, password)) = login {
            socks = socks.with_auth(user, password);
        }
        socks.oneshot(destination).await?
    } else {
        let mut tunnel = Tunnel::new(proxy.clone(), direct);
        if let Some((user, password)) = login {
            let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
            tunnel = tunnel.with_auth(format!("Basic {encoded}").parse()?);
        }
        tunnel.oneshot(destination).await?
    };
    Ok(stream.into_inner())
}
