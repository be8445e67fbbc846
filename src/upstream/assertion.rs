//! Speaking for a caller whose certificate ended at the proxy.

use std::sync::{Arc, Weak};

use arc_swap::ArcSwapOption;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use super::{
    Answer, ConnectionKind, Credentials, Endpoints, ForwardError, Preference, SendError,
    credential_store::CredentialStore, json_request,
};
use crate::{api::identity::UserInfo, http::Body};

/// The apiserver lower-cases an extra's key and then decodes it. Ours are lower-case already.
const ESCAPED_IN_KEYS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

/// The headers in which the apiserver expects a front proxy to name a user, in lower case.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FrontProxyHeaders {
    pub user: Vec<String>,
    pub uid: Vec<String>,
    pub group: Vec<String>,
    pub extra_prefix: Vec<String>,
}

impl FrontProxyHeaders {
    fn prefixed(prefix: &str) -> Self {
        let name = |suffix| vec![format!("{prefix}-{suffix}")];
        Self {
            user: name("user"),
            uid: name("uid"),
            group: name("group"),
            extra_prefix: name("extra-"),
        }
    }

    /// Whether a header could name a user. Such a header from a caller must not be passed on.
    pub(super) fn covers(&self, name: &HeaderName) -> bool {
        let name = name.as_str();
        [&self.user, &self.uid, &self.group].into_iter().flatten().any(|known| known == name)
            || self.extra_prefix.iter().any(|prefix| name.starts_with(prefix))
    }

    /// `None` if a header cannot carry some part of the identity unchanged.
    fn write(&self, headers: &mut HeaderMap, user: &UserInfo) -> Option<()> {
        let mut append = |name: &str, value: &str| {
            // HTTP trims a value, and ` admin` must not become `admin`.
            if value != value.trim() {
                return None;
            }
            let value = HeaderValue::from_bytes(value.as_bytes()).ok()?;
            let name = HeaderName::try_from(name).ok()?;
            headers.try_append(name, value).ok()?;
            Some(())
        };
        append(self.user.first()?, &user.username)?;
        if let Some(name) = self.uid.first().filter(|_| !user.uid.is_empty()) {
            append(name, &user.uid)?;
        }
        for group in &user.groups {
            append(self.group.first()?, group)?;
        }
        for (key, values) in &user.extra {
            let name = format!(
                "{}{}",
                self.extra_prefix.first()?,
                utf8_percent_encode(key, ESCAPED_IN_KEYS)
            );
            values.iter().try_for_each(|value| append(&name, value))?;
        }
        Some(())
    }
}

/// Tells the apiserver who a certificate caller is: by front-proxy headers if we have a
/// front-proxy certificate, and otherwise by impersonation.
pub struct Asserter {
    endpoints: Arc<Endpoints>,
    credentials: Arc<CredentialStore>,
    /// `None` until upstream has answered, and empty if it would not name any.
    headers: ArcSwapOption<FrontProxyHeaders>,
    /// The credentials with which the apiserver was last seen to honour those headers.
    verified: Mutex<Weak<Credentials>>,
}

impl Asserter {
    pub(super) fn new(endpoints: Arc<Endpoints>, credentials: Arc<CredentialStore>) -> Self {
        Self { endpoints, credentials, headers: ArcSwapOption::empty(), verified: Mutex::default() }
    }

    pub fn set_front_proxy_headers(&self, headers: FrontProxyHeaders) {
        if self.headers.load().as_deref() != Some(&headers) {
            self.headers.store(Some(Arc::new(headers)));
            *self.verified.lock() = Weak::new();
        }
    }

    pub(super) fn front_proxy_headers(&self) -> Option<Arc<FrontProxyHeaders>> {
        self.headers.load_full()
    }

    /// Makes a request on [`ConnectionKind::Asserted`] run as `user`.
    pub(super) async fn assert(
        &self,
        headers: &mut HeaderMap,
        user: &UserInfo,
        names: Option<&FrontProxyHeaders>,
    ) -> Result<(), ForwardError> {
        let credentials = self.credentials.current();
        strip_tokens(headers);
        let written = if credentials.has_front_proxy {
            // Unless we know every such header, a caller could add its own groups in one.
            let names = names.ok_or_else(|| {
                SendError::NotSent("the front-proxy headers are not known yet".into())
            })?;
            if names.user.is_empty() {
                let why = "it cannot read the front-proxy headers from the ConfigMap extension-apiserver-authentication";
                return Err(ForwardError::CannotAssert(why.into()));
            }
            self.verify_front_proxy(&credentials, names).await?;
            names.write(headers, user)
        } else if headers.keys().any(|name| name.as_str().starts_with("impersonate-")) {
            // The caller's own headers would be checked against our rights, not the caller's.
            return Err(ForwardError::CannotAssert("impersonation does not nest".into()));
        } else {
            credentials.authorize(headers).await?;
            FrontProxyHeaders::prefixed("impersonate").write(headers, user)
        };
        written.ok_or_else(|| {
            ForwardError::CannotAssert("its subject does not fit in an HTTP header".into())
        })
    }

    /// Turns an answer that refuses the proxy's rights, not the caller's, into an error that says so.
    pub(super) async fn check_answer(
        &self,
        response: Response<Body>,
    ) -> Result<Response<Body>, ForwardError> {
        let cannot = |why: &str| Err(ForwardError::CannotAssert(why.into()));
        match response.status() {
            StatusCode::UNAUTHORIZED => {
                self.credentials.note_status(response.status());
                cannot("the apiserver refuses the proxy's own credentials")
            }
            // Passed on, this 403 would read as if the caller had tried to impersonate.
            StatusCode::FORBIDDEN if !self.credentials.current().has_front_proxy => {
                let answer = Answer::read(response).await?;
                if memchr::memmem::find(&answer.body, b"cannot impersonate resource").is_some() {
                    return cannot("the proxy's account may not impersonate it");
                }
                let mut response = Response::new(Body::full(answer.body));
                *response.status_mut() = answer.status;
                *response.headers_mut() = answer.headers;
                Ok(response)
            }
            _ => Ok(response),
        }
    }

    /// If the apiserver took the certificate for an ordinary one, it would ignore our headers and
    /// run every caller as that certificate's user.
    async fn verify_front_proxy(
        &self,
        credentials: &Arc<Credentials>,
        names: &FrontProxyHeaders,
    ) -> Result<(), ForwardError> {
        if self.verified.lock().ptr_eq(&Arc::downgrade(credentials)) {
            return Ok(());
        }
        let user =
            UserInfo { username: "kube-levee:front-proxy-check".into(), ..UserInfo::default() };
        let review =
            json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview" });
        let path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
        let mut request = json_request(Method::POST, path, Some(&review))?;
        names.write(request.headers_mut(), &user);
        let exchange = async {
            let response =
                self.endpoints.send(ConnectionKind::Asserted, Preference::Any, request).await?;
            Answer::read(response).await
        };
        let answer = exchange.await.map_err(|error| SendError::not_sent(&error))?;
        if answer.status.is_server_error() || answer.status == StatusCode::TOO_MANY_REQUESTS {
            return Err(SendError::NotSent(answer.describe()).into());
        }
        if answer.json()["status"]["userInfo"]["username"] != user.username {
            let why = "the apiserver does not accept --proxy-client-cert-file as a front proxy's";
            return Err(ForwardError::CannotAssert(why.into()));
        }
        *self.verified.lock() = Arc::downgrade(credentials);
        Ok(())
    }
}

/// The certificate decided who the caller is. A token beside it must not get a second opinion.
fn strip_tokens(headers: &mut HeaderMap) {
    headers.remove(header::AUTHORIZATION);
    let offers = headers
        .get_all(header::SEC_WEBSOCKET_PROTOCOL)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let protocols: Vec<_> = offers
        .flat_map(|offer| offer.split(','))
        .map(str::trim)
        .filter(|protocol| !protocol.starts_with("base64url.bearer.authorization.k8s.io."))
        .collect();
    match HeaderValue::try_from(protocols.join(", ")) {
        Ok(value) if !value.is_empty() => headers.insert(header::SEC_WEBSOCKET_PROTOCOL, value),
        _ => headers.remove(header::SEC_WEBSOCKET_PROTOCOL),
    };
}
