//! `--local-token-checks` beside the apiserver's own TokenReviews.

use std::{
    fs,
    process::Command,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, EncodingKey, decode_header, encode};
use rcgen::KeyPair;
use serde_json::{Value, json};

use crate::harness::{
    ControlPlane, Options, Proxy, eventually,
    fixtures::{Account, named, pod, rule},
    process::output_of,
    until,
};

const LIST: &str = "/api/v1/namespaces?resourceVersion=0";
const MAX_LAG: Duration = Duration::from_secs(25);

struct Trial {
    plane: Arc<ControlPlane>,
    account: Account,
    proxy: Proxy,
}

impl Trial {
    async fn start() -> Self {
        let plane = ControlPlane::start(Options::default()).await;
        let account = plane.account(&[rule("", "namespaces", &["list"])]).await;
        let log = plane.folder.path("proxy-audit.log");
        let proxy = plane.proxy(&format!("{} --audit-log-path {log}", flags(&account))).await;
        Self { plane, account, proxy }
    }

    /// Who the apiserver takes a token for.
    async fn review(&self, token: &str) -> Option<Value> {
        let path = "/apis/authentication.k8s.io/v1/tokenreviews";
        let review = self.plane.admin().create(path, json!({ "spec": { "token": token } })).await;
        (review["status"]["authenticated"] == true).then(|| review["status"]["user"].clone())
    }

    async fn is_served(&self, token: &str) -> bool {
        self.proxy.anonymous().token(token).get(LIST).await.served() == "hit"
    }

    async fn until_accepted_locally(&self, token: &str) {
        until("it passes a local check", async || is_accepted_locally(&self.proxy, token).await)
            .await;
    }

    async fn assert_same_identity(&self, token: &str) {
        let reply = self.proxy.anonymous().token(token).get(LIST).await;
        let event = eventually("the read is logged", async || {
            let log = fs::read_to_string(self.plane.folder.path("proxy-audit.log")).ok()?;
            let line = log.lines().find(|line| line.contains(reply.header("audit-id")))?;
            serde_json::from_str::<Value>(line).ok()
        });
        assert_eq!(Some(event.await["user"].clone()), self.review(token).await);
    }

    /// Waits until both refuse the token, and checks that the proxy did not serve it for long after the
    /// apiserver had refused it. `neighbour` is of the same kind, and keeps their precedent renewed.
    async fn assert_soon_refused(&self, token: &str, neighbour: Option<&str>) {
        let mut refused_since = None;
        until("both refuse it", async || {
            if self.review(token).await.is_none() {
                refused_since.get_or_insert_with(Instant::now);
            }
            if let Some(neighbour) = neighbour {
                assert!(self.is_served(neighbour).await);
            }
            let lag = refused_since.map(|since| since.elapsed());
            let is_served = self.is_served(token).await;
            assert!(!is_served || lag.is_none_or(|lag| lag < MAX_LAG));
            !is_served && lag.is_some()
        })
        .await;
    }

    async fn token_bound_to(&self, kind: &str, name: &str) -> String {
        let reference = json!({ "apiVersion": "v1", "kind": kind, "name": name });
        self.plane.token(&self.account, json!({ "boundObjectRef": reference })).await
    }

    fn pods(&self) -> String {
        format!("/api/v1/namespaces/{}/pods", self.account.namespace)
    }

    async fn create_pod(&self, name: &str) -> String {
        let mut pod = pod(name, "node");
        pod["spec"]["serviceAccountName"] = self.account.name.as_str().into();
        self.plane.admin().create(&self.pods(), pod).await;
        self.token_bound_to("Pod", name).await
    }
}

/// With no memory of reviews, only a local check can accept a token that the apiserver refuses.
fn flags(account: &Account) -> String {
    format!("--local-token-checks --authn-cache-ttl 0s --shared-identity {}", account.user())
}

async fn is_accepted_locally(proxy: &Proxy, token: &str) -> bool {
    let count = async || proxy.metric("levee_local_token_checks_total", &[]).await;
    let before = count().await;
    proxy.anonymous().token(token).get(LIST).await.hit();
    count().await > before
}

fn claims_of(token: &str) -> Value {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap();
    serde_json::from_slice(&claims).unwrap()
}

#[tokio::test]
async fn only_what_the_apiserver_accepts_passes_and_as_the_same_user() {
    let trial = Trial::start().await;
    let Trial { plane, account, proxy } = &trial;
    let on_an_unknown_node = plane.pod_token(account, "unknown").await;
    plane.admin().create("/api/v1/nodes", named("node")).await;
    let good = trial.create_pod("good").await;
    for token in [&good, &on_an_unknown_node, &account.token] {
        trial.until_accepted_locally(token).await;
        trial.assert_same_identity(token).await;
    }

    let reviews = async || proxy.metric("levee_reviews_total", &["TokenReview"]).await;
    let mut herd = Vec::new();
    for number in 0..40 {
        herd.push(trial.create_pod(&format!("herd-{number}")).await);
    }
    trial.until_accepted_locally(&herd[39]).await;
    let before = reviews().await;
    for token in &herd {
        assert!(trial.is_served(token).await);
    }
    assert!(reviews().await - before < 10.0);

    let pem = fs::read_to_string(plane.folder.path("sa.key")).unwrap();
    let key_of = |pair: KeyPair| EncodingKey::from_ec_der(&pair.serialize_der());
    let key = key_of(KeyPair::from_pem(&pem).unwrap());
    let header = decode_header(&good).unwrap();
    let signed_with = |pointer: &str, value: Value| {
        let mut claims = claims_of(&good);
        let (parent, name) = pointer.rsplit_once('/').unwrap();
        claims.pointer_mut(parent).unwrap()[name] = value;
        encode(&header, &claims, &key).unwrap()
    };
    let renamed = signed_with("/jti", "another".into());
    trial.until_accepted_locally(&renamed).await;
    trial.assert_same_identity(&renamed).await;

    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let [head, body, signature] = Vec::from_iter(good.split('.'))[..] else { panic!() };
    let other_body = renamed.split('.').nth(1).unwrap();
    let no_algorithm = json!({ "alg": "none", "kid": header.kid }).to_string();
    let mut by_hmac = header.clone();
    by_hmac.alg = Algorithm::HS256;
    let public_key =
        EncodingKey::from_secret(&fs::read(plane.folder.path("sa.pub")).unwrap()).unwrap();
    let another_key = key_of(KeyPair::generate().unwrap());
    for (what, token) in [
        ("expired", signed_with("/exp", (now - 100).into())),
        ("not yet valid", signed_with("/nbf", (now + 1000).into())),
        ("another audience", plane.token(account, json!({ "audiences": ["vault"] })).await),
        ("another audience, with a pod", signed_with("/aud", json!(["vault"]))),
        ("another issuer", signed_with("/iss", "https://other.test".into())),
        ("an earlier account", signed_with("/kubernetes.io/serviceaccount/uid", "earlier".into())),
        ("an earlier pod", signed_with("/kubernetes.io/pod/uid", "earlier".into())),
        ("a lost Secret", signed_with("/kubernetes.io/secret", json!({ "name": "a", "uid": "a" }))),
        ("another key", encode(&header, &claims_of(&good), &another_key).unwrap()),
        ("the public key as a secret", encode(&by_hmac, &claims_of(&good), &public_key).unwrap()),
        ("altered", format!("{head}.{other_body}.{signature}")),
        ("unsigned", format!("{}.{body}.", BASE64_URL_SAFE_NO_PAD.encode(no_algorithm))),
        ("without its signature", format!("{head}.{body}.")),
    ] {
        assert!(trial.is_served(&good).await && trial.is_served(&account.token).await);
        assert_eq!(trial.review(&token).await, None, "{what}");
        assert_eq!(proxy.anonymous().token(&token).get(LIST).await.status, 401, "{what}");
    }

    let secrets = format!("/api/v1/namespaces/{}/secrets", account.namespace);
    plane.admin().create(&secrets, named("secret")).await;
    for (kind, name) in [("Secret", "secret"), ("Node", "node")] {
        let token = trial.token_bound_to(kind, name).await;
        assert!(!is_accepted_locally(proxy, &token).await, "{kind}");
        trial.assert_same_identity(&token).await;
    }
}

#[tokio::test]
async fn a_token_whose_pod_key_or_account_has_gone_soon_stops_passing() {
    let trial = Trial::start().await;
    let Trial { plane, account, .. } = &trial;
    let admin = plane.admin();
    let neighbour = trial.create_pod("neighbour").await;
    let deleted = trial.create_pod("deleted").await;
    let made_again = trial.create_pod("made-again").await;
    for (token, name) in [(&deleted, "deleted"), (&made_again, "made-again")] {
        trial.until_accepted_locally(token).await;
        admin.delete(&format!("{}/{name}", trial.pods())).await;
    }
    let successor = trial.create_pod("made-again").await;
    for token in [&deleted, &made_again] {
        trial.assert_soon_refused(token, Some(&neighbour)).await;
    }
    trial.until_accepted_locally(&successor).await;

    // The new key is of the kind that most clusters have.
    let mut openssl = Command::new("sh");
    openssl.current_dir(plane.folder.root());
    openssl.args([
        "-c",
        "openssl genrsa -out sa.key 2048 && openssl rsa -in sa.key -pubout -out sa.pub",
    ]);
    output_of(openssl).await;
    let setup = plane.setup(plane.account_in(crate::harness::fixtures::PROXIES).await);
    let own_user = setup.account.user();
    let certificate = plane.ca.client(&own_user, &["system:masters"]);
    let kubeconfig =
        plane.anonymous().certificate(&certificate).kubeconfig(&setup.folder, "lasting");
    // A proxy whose own token the old key signed would lose the apiserver too.
    let lasting = setup.start(&format!("{} --kubeconfig {kubeconfig}", flags(account))).await;
    let trial = Trial { proxy: lasting.ready().await, ..trial };
    let Trial { plane, account, .. } = &trial;
    trial.until_accepted_locally(&neighbour).await;
    plane.kill_apiserver(plane.address);
    plane.start_apiserver(plane.address).await;
    trial.assert_soon_refused(&neighbour, None).await;

    let bound = trial.token_bound_to("Pod", "neighbour").await;
    let unbound = plane.token(account, json!({})).await;
    assert_eq!(decode_header(&bound).unwrap().alg, Algorithm::RS256);
    for token in [&bound, &unbound] {
        until("the proxy is back", async || trial.is_served(token).await).await;
        trial.until_accepted_locally(token).await;
    }
    let accounts = format!("/api/v1/namespaces/{}/serviceaccounts", account.namespace);
    plane.admin().delete(&format!("{accounts}/{}", account.name)).await;
    plane.admin().create(&accounts, named(&account.name)).await;
    let of_the_new_account = plane.token(account, json!({})).await;
    tokio::join!(
        trial.assert_soon_refused(&bound, None),
        trial.assert_soon_refused(&unbound, Some(&of_the_new_account))
    );
}

#[tokio::test]
async fn without_the_pods_or_the_keys_tokens_are_reviewed() {
    let Trial { plane, account, .. } = Trial::start().await;
    let bound = plane.pod_token(&account, "node").await;
    let own = plane.account(&[rule("", "namespaces", &["list", "watch"])]).await;
    plane.bind(json!({ "kind": "User", "name": own.user() }), None, "system:auth-delegator").await;
    let pods = plane.grant(&own.user(), None, &[rule("", "pods", &["list", "watch"])]).await;
    let start = async || plane.setup(own.clone()).start(&flags(&account)).await.ready().await;

    let proxy = start().await;
    until("it passes", async || is_accepted_locally(&proxy, &bound).await).await;
    plane.admin().delete(&pods).await;
    until("the pods are out of date", async || !is_accepted_locally(&proxy, &bound).await).await;
    assert!(is_accepted_locally(&proxy, &account.token).await);
    assert!(proxy.process.log().contains("cannot follow these pods"));

    let bindings = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
    plane.admin().delete(&format!("{bindings}/system:service-account-issuer-discovery")).await;
    let keys = json!({ "verb": "get", "path": "/openid/v1/jwks" });
    let asker = json!({ "groups": ["system:serviceaccounts"], "nonResourceAttributes": keys });
    plane.until_allowed(asker, false).await;
    let proxy = start().await;
    until("it says so", async || proxy.process.log().contains("cannot read /openid/v1/jwks")).await;
    assert!(!is_accepted_locally(&proxy, &account.token).await);
}
