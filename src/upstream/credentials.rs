//! What the proxy presents to an apiserver, on each kind of connection.

use std::{convert::Infallible, future::ready, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Request, Response, Uri, header};
use kube::{
    Config,
    client::{
        ConfigExt,
        middleware::{AuthLayer, ExtraHeadersLayer},
    },
    config::AuthInfo,
};
use rustls::{ClientConfig, pki_types::ServerName, sign::SingleCertAndKey};
use secrecy::ExposeSecret;
use tower::{BoxError, Layer, ServiceExt, service_fn};

use super::{
    SendError,
    kubeconfig::{self, Choice, Loaded},
    pinned,
};
use crate::{file_follower::FileDigests, tls::files};

pub const USER_AGENT: &str = concat!("kube-levee/", env!("CARGO_PKG_VERSION"));

/// A kind of upstream connection. They are never mixed: the apiserver prefers a certificate to a
/// token, so a caller's token sent beside our certificate would run as us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectionKind {
    /// The proxy's own identity, for mirrors and reviews.
    Own,
    /// No certificate, so that whatever the request carries decides.
    NoCertificate,
    /// The identity of a certificate caller, asserted by front-proxy headers or by impersonation.
    Asserted,
    /// As `NoCertificate`, for tokens that we have never seen accepted. After a 401 the apiserver
    /// closes the connection, which must not happen to the others.
    Unreviewed,
}

#[derive(Clone, Debug, Default)]
pub struct CredentialSource {
    pub kubeconfig: Choice,
    /// A certificate and key that the apiserver trusts to name users.
    pub front_proxy: Option<(PathBuf, PathBuf)>,
}

pub struct Credentials {
    pub server: Uri,
    /// Where they came from, for messages.
    pub origin: String,
    pub(super) server_name: Option<ServerName<'static>>,
    pub(super) proxy: Option<Uri>,
    pub(super) has_front_proxy: bool,
    /// It runs a plugin, which may hand out a certificate that expires.
    pub(super) has_plugin: bool,
    pub(super) files_read: FileDigests,
    own: Arc<ClientConfig>,
    no_certificate: Arc<ClientConfig>,
    asserted: Arc<ClientConfig>,
    authorization: Option<AuthLayer>,
    /// It adds the headers for the kubeconfig's `as`, `as-groups` and the like.
    impersonation: ExtraHeadersLayer,
}

impl Credentials {
    /// This may run a credential plugin, and block.
    pub fn load(source: &CredentialSource) -> Result<Self> {
        let Loaded { config, origin, files_read } = source.kubeconfig.load()?;
        let mut credentials = Self::new(config, files_read).context(origin.clone())?;
        credentials.origin = origin;
        if let Some((certificate, key)) = &source.front_proxy {
            credentials.files_read.add(certificate);
            credentials.files_read.add(key);
            let pair =
                files::read_key_pair(certificate, key).context("--proxy-client-cert-file")?;
            let mut tls = ClientConfig::clone(&credentials.no_certificate);
            tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(pair));
            credentials.asserted = Arc::new(tls);
            credentials.has_front_proxy = true;
        }
        Ok(credentials)
    }

    /// Presents nothing of our own, and trusts a server whose certificate one of `authorities` signed.
    pub fn trusting(server: Uri, authorities: &str) -> Result<Self> {
        let mut config = Config::new(server);
        config.root_cert =
            Some(files::parse_certificates(authorities)?.iter().map(|der| der.to_vec()).collect());
        Self::new(config, FileDigests::default())
    }

    /// The server's certificate must have this name, whatever its URL.
    pub fn asking_for(mut self, name: &'static str) -> Self {
        self.server_name = ServerName::try_from(name).ok();
        self
    }

    pub fn new(mut config: Config, files_read: FileDigests) -> Result<Self> {
        check_server(&config.cluster_url).map_err(|error| anyhow!("`server`: {error}"))?;
        if let Some(proxy) = &config.proxy_url {
            let supported = matches!(proxy.scheme_str(), Some("http" | "socks5"));
            ensure!(supported, "`proxy-url` or HTTPS_PROXY: use an http:// or a socks5:// proxy");
        }
        read_user_files(&mut config.auth_info)?;
        // A plugin is not run if the user also has a token, a name or a provider.
        let AuthInfo { exec, token, username, auth_provider, .. } = &config.auth_info;
        if token.is_none() && username.is_none() && auth_provider.is_none() {
            exec.iter().try_for_each(kubeconfig::check_plugin)?;
        }
        let tls = |config: &Config| -> Result<_> {
            let mut tls = config.rustls_client_config()?;
            pinned::trust_listed_certificates(&mut tls, config);
            // A resumed session would carry over the identity of the one that it resumes.
            tls.resumption = rustls::client::Resumption::disabled();
            Ok(Arc::new(tls))
        };
        let own = tls(&config)
            .context("the user's client certificate, key or `exec` plugin is unusable")?;
        let mut anonymous = config.clone();
        anonymous.auth_info = AuthInfo::default();
        let server_name = config.tls_server_name.clone().filter(|name| !name.is_empty());
        Ok(Self {
            server_name: server_name
                .map(ServerName::try_from)
                .transpose()
                .context("`tls-server-name`")?,
            origin: String::new(),
            has_front_proxy: false,
            has_plugin: config.auth_info.exec.is_some(),
            files_read,
            no_certificate: tls(&anonymous)?,
            asserted: own.clone(),
            own,
            authorization: config.auth_layer().context("cannot get the user's token")?,
            impersonation: config.extra_headers_layer().context("`as`")?,
            proxy: config.proxy_url,
            server: config.cluster_url,
        })
    }

    pub(super) fn tls(&self, kind: ConnectionKind) -> &ClientConfig {
        match kind {
            ConnectionKind::Own => &self.own,
            ConnectionKind::NoCertificate | ConnectionKind::Unreviewed => &self.no_certificate,
            ConnectionKind::Asserted => &self.asserted,
        }
    }

    /// Makes a request the kubeconfig user's own.
    pub async fn sign(&self, headers: &mut HeaderMap) -> Result<(), SendError> {
        let echo = service_fn(|request: Request<()>| async { Ok::<_, Infallible>(request) });
        let Ok(request) = self.impersonation.layer(echo).oneshot(Request::new(())).await;
        let (head, ()) = request.into_parts();
        headers.extend(head.headers);
        headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        self.authorize(headers).await
    }

    /// Adds the kubeconfig user's `Authorization`, if it has one.
    pub(super) async fn authorize(&self, headers: &mut HeaderMap) -> Result<(), SendError> {
        let Some(layer) = &self.authorization else { return Ok(()) };
        // kube offers its token refresh only as a layer, so it is run around a service that echoes.
        let echo =
            service_fn(|request: Request<String>| ready(Ok::<_, BoxError>(Response::new(request))));
        let signed: BoxFuture<'_, Result<Response<Request<String>>, BoxError>> =
            Box::pin(layer.layer(echo).oneshot(Request::new(String::new())));
        // The error can quote the plugin's output.
        let signed =
            signed.await.map_err(|_| SendError::NotSent("the credential plugin failed".into()))?;
        let (head, _) = signed.into_body().into_parts();
        headers.extend(head.headers);
        Ok(())
    }
}

pub fn check_server(url: &Uri) -> Result<(), &'static str> {
    match (url.scheme_str(), url.authority()) {
        (Some("https"), Some(authority)) if !authority.as_str().contains('@') => Ok(()),
        // Whatever answers on plain HTTP, such as `kubectl proxy`, runs every request as itself.
        (Some("http"), _) => {
            Err("plain HTTP cannot carry each caller's identity; use the apiserver's https URL")
        }
        _ => Err("write a URL such as https://apiserver.example:6443"),
    }
}

/// Reads the files here rather than in kube, which does not trim a token or name the file at fault.
fn read_user_files(user: &mut AuthInfo) -> Result<()> {
    if let Some(path) = user.token_file.take() {
        let token = files::read_text(path.as_ref()).context("`tokenFile`")?;
        ensure!(!token.trim().is_empty(), "`tokenFile`: {path} is empty; put the token in it");
        user.token = Some(token.into());
    }
    user.token = user.token.take().map(|token| token.expose_secret().trim().into());
    user.token.take_if(|token| token.expose_secret().is_empty());
    if user
        .token
        .as_ref()
        .is_some_and(|token| !token.expose_secret().bytes().all(|b| b.is_ascii_graphic()))
    {
        bail!("`token` or `tokenFile` holds more than a token; leave only the token, on one line");
    }
    if let (Some(certificate), Some(key)) = (&user.client_certificate, &user.client_key)
        && user.client_certificate_data.is_none()
    {
        files::read_key_pair(certificate.as_ref(), key.as_ref()).context("`client-certificate`")?;
        user.client_certificate_data = Some(kubeconfig::inline(certificate.as_ref())?);
        user.client_key_data = Some(kubeconfig::inline(key.as_ref())?.into());
    }
    Ok(())
}
