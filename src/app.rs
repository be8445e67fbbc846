//! The proxy's parts, put together and run.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures_util::future::OptionFuture;
use prometheus_client::{metrics::counter::Counter, registry::Registry};
use rustix::system::uname;
use tokio::time::{Instant, sleep};
use tracing::info;

use crate::{
    admin::{Admin, ConfigStatus, Parts},
    auth::{self, Authenticator, Authorizer, GivenObjects},
    gets::SharedGets,
    limit::{self, Buffers, Clients, ListMemory, Shedder, Slots, UpstreamLimiter},
    mirror::{MirrorSettings, Mirrors},
    reads::{Fallbacks, Reads, Scans},
    rules::Rule,
    server::{
        self, ApplyRules, AuditLog, Authenticate, ConnectionServer, Connections, CountTraffic,
        Forwarding, GetRouter, Lifecycle, Limit, LoadedRules, Observer, OffSwitch, RequestMetrics,
        Router, Screen, Stack, Steps, StopSignals,
    },
    tls::{Certificate, Tls},
    traffic::{Ledger, Recent},
    upstream::{self, Credentials, Endpoints, OwnClient, TlsOverTcp, Upstream},
};

/// Idle things are freed after a few of these.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct ProxySettings {
    pub upstream: upstream::UpstreamSettings,
    pub auth: auth::AuthSettings,
    pub mirror: MirrorSettings,
    pub clients: limit::ClientSettings,
    pub rules: Vec<Arc<Rule>>,
    pub certificate: Certificate,
    pub certificate_for_relays: Option<Certificate>,
    /// The namespace and name of a ConfigMap.
    pub off_switch: Option<(String, String)>,
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub audit_log_path: Option<PathBuf>,
    pub share_gets: bool,
    pub observe: bool,
    pub observe_replicas: u32,
    pub bookmark_interval: Duration,
    pub handshake_timeout: Duration,
    pub stall_timeout: Duration,
    pub max_connection_age: Duration,
    pub drain_timeout: Duration,
    pub max_connections: usize,
    /// The places for relays' checks, which are apart from those for agents.
    pub max_checks: usize,
    pub auto_shed: bool,
    pub max_upstream_requests: usize,
    pub max_upstream_watches: usize,
}

/// Serves until a signal comes and the connections have drained. `reload` runs beside that.
pub async fn run<F: Future<Output = ()> + Send + 'static>(
    settings: ProxySettings,
    reload: impl FnOnce(Parts) -> F,
) -> Result<()> {
    let credentials = Credentials::load(&settings.upstream.source)?;
    let origin = credentials.origin.clone();
    let upstream = Upstream::new(settings.upstream.clone(), credentials, Arc::new(TlsOverTcp));
    let mut registry = Registry::with_prefix("levee");
    let app = App::new(&settings, &upstream, &mut registry)?;
    let tls = Arc::new(Tls::new(settings.certificate, settings.certificate_for_relays)?);
    let listener = server::bind(settings.listen, "--listen")?;
    let admin_listener = server::bind(settings.admin_listen, "--admin-listen")?;
    let mut stop = StopSignals::listen()?;

    tokio::spawn(upstream.clone().run());
    refuse_untrusted(&upstream.endpoints, &origin).await?;
    info!(listen = %listener.local_addr()?, admin = %admin_listener.local_addr()?, "serving");
    tokio::spawn(app.clone().maintain());
    tokio::spawn(reload(app.parts.clone()));
    tokio::spawn(tls.clone().follow(settings.upstream.reload_interval));
    tokio::spawn(Admin::new(app.parts.clone(), tls.clone(), registry).accept(admin_listener));

    let Parts { connections, lifecycle, off_switch, endpoints, .. } = app.parts.clone();
    let server = ConnectionServer {
        tls,
        stack: app.stack,
        connections: connections.clone(),
        lifecycle: lifecycle.clone(),
        off_switch,
        endpoints,
        is_ready: Box::new(move || app.parts.unreadiness().is_none()),
        handshake_timeout: settings.handshake_timeout,
        stall_timeout: settings.stall_timeout,
        close_timeout: 2 * settings.stall_timeout,
    };
    tokio::select! {
        () = server::accept(listener, Arc::new(server)) => {}
        () = stop.next() => {}
    }
    // A second signal cuts the drain short.
    tokio::select! {
        () = lifecycle.drain(&connections, settings.drain_timeout) => {}
        () = stop.next() => {}
    }
    Ok(())
}

/// Everything between an agent's connection and upstream. It opens no socket, so tests can run it
/// on a paused clock.
#[derive(Clone)]
pub struct App {
    pub stack: Stack,
    pub parts: Parts,
    authenticator: Arc<Authenticator>,
    authorizer: Arc<Authorizer>,
    gets: Arc<GetRouter>,
    own: OwnClient,
}

impl App {
    pub fn new(
        settings: &ProxySettings,
        upstream: &Upstream,
        registry: &mut Registry,
    ) -> Result<Self> {
        let Upstream { endpoints, own, asserter, forwarder, .. } = upstream.clone();
        let observing = settings.observe;
        let (authenticator, authorizer) =
            auth::new(settings.auth.clone(), own.clone(), asserter, registry)?;
        let connections =
            Arc::new(Connections::new(settings.max_connections, settings.max_checks, registry));
        let off_switch = Arc::new(OffSwitch::new(settings.off_switch.clone()));
        let parts = Parts {
            mirrors: Mirrors::new(settings.mirror.clone(), own.clone(), registry),
            clients: Arc::new(Clients::new(settings.clients.clone())),
            forwarding: Arc::new(Forwarding {
                forwarder,
                limiter: UpstreamLimiter::new(settings.max_upstream_requests),
                shedder: settings.auto_shed.then(|| Shedder::new(observing)),
                list_memory: ListMemory::default(),
                streams: Slots::new(settings.max_upstream_watches),
                anonymous_buffers: Buffers::default(),
                anonymous_priority_slots: Slots::new(Forwarding::ANONYMOUS_PRIORITY_SLOTS),
                authenticator: authenticator.clone(),
                connections: connections.clone(),
                observing,
            }),
            requests: Arc::new(RequestMetrics::new(registry)),
            recent: Arc::new(Recent::new(Instant::now())),
            ledger: Arc::new(Ledger::default()),
            own_traffic: own.traffic.clone(),
            name: uname().nodename().to_string_lossy().into(),
            rules: LoadedRules::new(settings.rules.clone(), observing),
            config: Arc::new(ConfigStatus::new(registry)),
            observer: observing.then(|| Arc::new(Observer::new(settings.observe_replicas))),
            lifecycle: Arc::new(Lifecycle::new(settings.max_connection_age, off_switch.clone())),
            off_switch: off_switch.clone(),
            connections: connections.clone(),
            endpoints: endpoints.clone(),
            shared_identities: Arc::new(settings.auth.shared_identities.clone()),
        };
        registry.register_collector(Box::new(parts.rules.clone()));
        let bytes = Counter::default();
        registry.register(
            "response_bytes",
            "Bytes of response bodies, as they were sent",
            bytes.clone(),
        );
        let audit = settings.audit_log_path.as_ref().map(|path| AuditLog::open(path, registry));
        let audit = audit.transpose()?.map(Arc::new);
        let gets = Arc::new(GetRouter {
            authorizer: authorizer.clone(),
            given: GivenObjects::new(&settings.auth),
            mirrors: parts.mirrors.clone(),
            shared: Arc::new(SharedGets::default()),
            forwarding: parts.forwarding.clone(),
            audit: audit.clone(),
        });
        let steps = Steps {
            metrics: parts.requests.clone(),
            authenticate: Arc::new(Authenticate {
                authenticator: authenticator.clone(),
                recent: parts.recent.clone(),
                observing,
            }),
            screen: Arc::new(Screen {
                policy: settings.mirror.policy.clone(),
                gets: settings.share_gets.then(|| gets.shared.clone()),
                observing,
                off_switch,
            }),
            count: Arc::new(CountTraffic {
                bytes,
                ledger: parts.ledger.clone(),
                recent: parts.recent.clone(),
                observer: parts.observer.clone(),
            }),
            rules: Arc::new(ApplyRules::new(parts.rules.clone())),
            limit: Arc::new(Limit { clients: parts.clients.clone(), connections }),
            router: Arc::new(Router {
                authorizer: authorizer.clone(),
                reads: Reads {
                    mirrors: parts.mirrors.clone(),
                    bookmark_interval: settings.bookmark_interval,
                    scans: Scans::default(),
                    fallbacks: Fallbacks::default(),
                },
                forwarding: parts.forwarding.clone(),
                endpoints,
                gets: gets.clone(),
                audit,
            }),
        };
        Ok(Self { stack: steps.into_stack(), parts, authenticator, authorizer, gets, own })
    }

    /// The work that no request asks for. It never ends.
    pub async fn maintain(self) {
        let Parts { mirrors, clients, lifecycle, endpoints, forwarding, recent, observer, .. } =
            &self.parts;
        let sweep = async {
            loop {
                sleep(SWEEP_INTERVAL).await;
                mirrors.sweep();
                clients.sweep();
                self.authenticator.sweep();
                self.authorizer.sweep();
                self.gets.sweep();
                // Left alone, the allocator gives freed memory back only while it is busy.
                mimalloc::collect(true);
            }
        };
        let outages = lifecycle.follow_outages(
            endpoints,
            &forwarding.limiter,
            mirrors.settings().max_staleness,
        );
        let ticks = async {
            loop {
                sleep(Recent::TICK).await;
                recent.tick(Instant::now());
            }
        };
        let version = OptionFuture::from(
            observer.as_ref().map(|observer| observer.follow_version(self.own.clone())),
        );
        let shedder = forwarding.shedder.as_ref();
        let probes = shedder.map(|shedder| server::probe_for_overload(shedder, &self.own));
        tokio::join!(
            OptionFuture::from(probes),
            sweep,
            ticks,
            version,
            outages,
            self.parts.off_switch.follow(&self.own),
            self.authenticator.run(&self.own),
            mirrors.clone().run()
        );
    }
}

/// An apiserver that is down may come up, but one that we do not trust is a mistake in the settings.
async fn refuse_untrusted(endpoints: &Endpoints, origin: &str) -> Result<()> {
    endpoints.until_checked().await;
    if !endpoints.is_down() {
        return Ok(());
    }
    let untrusted = endpoints.reports().into_iter().find(|endpoint| endpoint.is_untrusted);
    let Some(endpoint) = untrusted else { return Ok(()) };
    bail!(
        "{}: {}; fix `certificate-authority` or `tls-server-name` in {origin}, or use a name that \
         the apiserver's certificate has",
        endpoint.name,
        endpoint.problem.unwrap_or_default()
    )
}
