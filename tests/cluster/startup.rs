//! Settings, as people give them and get them wrong.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use crate::harness::{
    Client, ControlPlane, Proxy, Scratch,
    fixtures::{PROXIES, everything},
    pki::Ca,
    process::run,
    proxy::command,
};

#[tokio::test]
async fn a_mistake_stops_start_up_with_its_place_and_its_remedy() {
    let plane = ControlPlane::shared().await;
    let (home, account) = (Scratch::new(), plane.account_in(PROXIES).await);
    let client = plane.anonymous().token(&account.token);
    let good = fs::read_to_string(client.kubeconfig(&home, "good")).unwrap();
    plane.ca.server("a").save(&home, "a");
    plane.ca.server("b").save(&home, "b");
    Client::new(plane.address, &Ca::new("other").pem()).kubeconfig(&home, "wrong-ca");
    client.kubeconfig_with(&home, "no-token", json!({ "tokenFile": "absent-token" }));
    let plugin = json!({ "apiVersion": "client.authentication.k8s.io/v1", "command": "no-such-plugin", "installHint": "Get it from\nthe shop" });
    client.kubeconfig_with(&home, "no-plugin", json!({ "exec": plugin }));
    for (name, contents) in [
        ("typo.yaml", "clientQPS: 5".into()),
        ("unit.yaml", "max-staleness: 90".into()),
        ("twice.yaml", "listen: :1\nlisten: :2".into()),
        ("star.yaml", "cache:\n- *.cilium.io".into()),
        ("format.yaml", "log-format: xml".into()),
        ("fast.yaml", "user-limits: {a: {qps: fast}}".into()),
        ("limits.yaml", "user-limits:\n  a: {rate: 1}".into()),
        (
            "broken.kubeconfig",
            format!("users:\n- name: a\n  user:\n    token: {}\n   oops: [", account.token),
        ),
        ("plain.kubeconfig", good.replace("https://", "http://")),
        ("no-user.kubeconfig", good.replace(r#""user":"test""#, r#""user":"ghost""#)),
    ] {
        home.write(name, contents);
    }
    let busy = format!("--admin-listen {}", plane.address);
    for (flags, expected) in [
        ("--max-stalenes 1s", &["--max-staleness"][..]),
        ("--max-cache-bytes 2GB", &["--max-cache-bytes", "2Gi"]),
        ("--cache Pods", &["--cache", "lower-case"]),
        ("--upstream 10.0.0.1:6443", &["--upstream", "https://"]),
        ("--config absent.yaml", &["--config", "absent.yaml"]),
        ("--config typo.yaml", &["typo.yaml", "clientQPS", "`client-qps`"]),
        ("--config unit.yaml", &["unit.yaml", "max-staleness", "90s"]),
        ("--config twice.yaml", &["twice.yaml", "listen", "line 2"]),
        ("--config star.yaml", &["star.yaml", "line 2", "quote"]),
        ("--config format.yaml", &["format.yaml", "log-format", "text, json"]),
        ("--config limits.yaml", &["limits.yaml", "user-limits", "rate", "qps"]),
        ("--config fast.yaml", &[r#"`user-limits`: "a": `qps`"#, "a number", "fast"]),
        ("--kubeconfig no-plugin.kubeconfig", &["no-such-plugin", "Get it from\nthe shop"]),
        ("--check --config unit.yaml", &["unit.yaml", "max-staleness"]),
        ("--check --tls-cert-file a.crt --tls-private-key-file b.key", &["a.crt", "matching"]),
        ("--kubeconfig absent", &["absent", "No such file"]),
        ("--kubeconfig broken.kubeconfig", &["broken.kubeconfig", "line 5"]),
        ("--kubeconfig plain.kubeconfig", &["plain.kubeconfig", "`server`", "https"]),
        ("--kubeconfig no-user.kubeconfig", &["no-user.kubeconfig", "ghost", "`users`"]),
        (
            "--kubeconfig no-token.kubeconfig",
            &["no-token.kubeconfig", "`tokenFile`", "absent-token"],
        ),
        (
            "--kubeconfig wrong-ca.kubeconfig --listen :0 --admin-listen :0",
            &["wrong-ca.kubeconfig", "`certificate-authority`"],
        ),
        ("--context ghost", &["good.kubeconfig", "ghost", "it has: test"]),
        ("--tls-cert-file a.crt", &["--tls-private-key-file"]),
        ("--tls-cert-file a.crt --tls-private-key-file b.key", &["a.crt", "b.key", "matching"]),
        (
            "--tls-cert-file a.key --tls-private-key-file a.key",
            &["--tls-cert-file", "a.key", "BEGIN CERTIFICATE"],
        ),
        ("--client-ca-file a.key", &["--client-ca-file", "a.key"]),
        (&format!("{busy} --listen localhost:0"), &["--admin-listen", "in use", "choose another"]),
    ] {
        let mut serve = command(&home);
        serve
            .current_dir(home.root())
            .env("KUBECONFIG", "good.kubeconfig")
            .env("KUBE_LEVEE_LOG_LEVEL", "error");
        serve.arg("serve").args(flags.replace(" :0", " localhost:0").split_whitespace());
        let (succeeded, output) = run(serve).await;
        assert!(!succeeded && output.matches("error: ").count() == 1, "{flags}: {output}");
        assert!(expected.iter().all(|part| output.contains(part)), "{flags}: {output}");
        assert!(!output.contains(&account.token[..40]), "{flags}: {output}");
    }
    let mut serve = command(&home);
    serve.arg("serve");
    assert!(run(serve).await.1.contains("pass --kubeconfig"));
}

#[tokio::test]
async fn a_flag_beats_a_variable_which_beats_the_file() {
    let plane = ControlPlane::shared().await;
    for (variable, flag, expected) in [
        (None, "", 1 << 30),
        (Some("2Gi"), "", 2 << 30),
        (Some("2Gi"), "--max-cache-bytes 3Gi", 3_u64 << 30),
    ] {
        let mut setup = plane.setup(plane.account_in(PROXIES).await);
        let config = setup.folder.write(
            "config.yaml",
            "max-cache-bytes: 1Gi\nwarm: [nodes, services]\nbridge-gaps: false\n",
        );
        setup
            .command
            .env("KUBE_LEVEE_CONFIG", config)
            .envs(variable.map(|value| ("KUBE_LEVEE_MAX_CACHE_BYTES", value)));
        let proxy = setup.start(flag).await.ready().await;
        assert_eq!(proxy.metric("levee_cache_limit_bytes", &[]).await, expected as f64);
        assert_eq!(proxy.metric("levee_mirrors", &["live"]).await, 2.0);
    }
}

#[tokio::test]
async fn the_generated_ca_is_made_once_and_kept() {
    let plane = ControlPlane::shared().await;
    let (state, account) = (Scratch::new(), plane.account_in(PROXIES).await);
    let kubeconfig = plane.anonymous().token(&account.token).kubeconfig(&state, "own");
    let read = |name: &str| fs::read_to_string(state.path(name)).unwrap();
    let mut seen = Vec::new();
    for flags in ["", "", "--tls-san levee.example"] {
        let mut serve = command(&state);
        serve
            .args(["serve", "--kubeconfig", &kubeconfig, "--state-dir", &state.path("")])
            .args(flags.split_whitespace());
        let proxy = Proxy::spawn(serve, Scratch::new(), "").await;
        Client::new(proxy.address, &read("ca.crt")).get("/version").await.ok();
        seen.push((read("ca.crt"), read("tls.crt")));
    }
    assert!(seen[0] == seen[1] && seen[0].0 == seen[2].0 && seen[0].1 != seen[2].1);
    assert_eq!(fs::metadata(state.path("ca.key")).unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test]
async fn credentials_come_from_an_exec_plugin_too() {
    let plane = ControlPlane::shared().await;
    let (own, account) = (plane.account_in(PROXIES).await, plane.account(&[everything()]).await);
    let admin = &plane.admin_pair;
    for status in [
        json!({ "token": own.token }),
        json!({ "clientCertificateData": admin.certificate, "clientKeyData": admin.key }),
    ] {
        let (setup, version) = (plane.setup(own.clone()), "client.authentication.k8s.io/v1");
        let answer = setup.folder.write(
            "answer",
            json!({ "apiVersion": version, "kind": "ExecCredential", "status": status })
                .to_string(),
        );
        let exec = json!({ "apiVersion": version, "command": "cat", "args": [answer], "interactiveMode": "Never" });
        plane.anonymous().kubeconfig_with(&setup.folder, "own", json!({ "exec": exec }));
        let proxy = setup.start("").await;
        proxy.client(&account).get("/api/v1/nodes?resourceVersion=0").await.hit();
        assert_eq!(proxy.anonymous().get("/api/v1/nodes").await.status, 403);
    }
}

#[tokio::test]
async fn files_work_as_people_save_them() {
    let plane = ControlPlane::shared().await;
    let (own, reader) = (plane.account_in(PROXIES).await, plane.account(&[everything()]).await);
    type Save = fn(&str) -> Vec<u8>;
    let ways: [(Save, &str); 3] = [
        (|text| text.replace('\n', "\r\n").into(), "genrsa -traditional 2048"),
        (|text| format!("\u{feff}{text}").into(), "ecparam -name prime256v1 -genkey"),
        (
            |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            "genpkey -algorithm ed25519",
        ),
    ];
    for (save, make_key) in ways {
        let home = Scratch::new();
        // PKCS#1, SEC1 and PKCS#8, in turn.
        let mut openssl = std::process::Command::new("sh");
        let sign = "req -x509 -key key.pem -subj /CN=x -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        openssl
            .current_dir(home.root())
            .args(["-c", &format!("openssl {make_key} > key.pem && openssl {sign}")]);
        let certificate = crate::harness::process::output_of(openssl).await;
        let clusters = format!(
            "# ours\nclusters:\n- name: c\n  cluster: {{server: '{}', certificate-authority: ../pki/ca.crt}}\n",
            plane.address
        );
        let users = json!({
            "current-context": "x",
            "contexts": [{ "name": "x", "context": { "cluster": "c", "user": "u" } }],
            "users": [{ "name": "u", "user": { "tokenFile": "token" } }],
        });
        for (name, text) in [
            ("kube/clusters", clusters),
            ("pki/users.json", serde_json::to_string_pretty(&users).unwrap()),
            ("pki/ca.crt", plane.ca.pem()),
            ("pki/token", format!("{}\n", own.token)),
            ("pki/tls.crt", certificate.clone()),
            ("pki/tls.key", fs::read_to_string(home.path("key.pem")).unwrap()),
            ("etc/config", "---\n# ours\ntls-cert-file: ../pki/tls.crt # relative\ntls-private-key-file: ../pki/tls.key\nwarm: nodes\ncache:\n".into()),
        ] {
            home.write(name, save(&text));
        }
        let mut serve = command(&home);
        serve.env("KUBECONFIG", "kube/clusters:absent::pki/users.json").args([
            "serve",
            "--config",
            "etc/config",
        ]);
        let proxy = Proxy::spawn(serve, home, &certificate).await.ready().await;
        proxy.client(&reader).get("/api/v1/nodes?resourceVersion=0").await.hit();
    }
}

#[tokio::test]
async fn the_apiservers_own_certificate_can_stand_for_its_ca_but_no_other_can() {
    let plane = ControlPlane::shared().await;
    let trusting = async |authority: String| {
        let setup = plane.setup(plane.account_in(PROXIES).await);
        setup.folder.write("own-ca.crt", authority);
        setup
    };
    let own = std::fs::read_to_string(plane.folder.path("apiserver.crt")).unwrap();
    trusting(own).await.start("").await.ready().await;
    let lookalike = trusting(plane.ca.server("kube-apiserver").certificate).await;
    let (succeeded, output) = run(lookalike.command).await;
    assert!(!succeeded && output.contains("UnknownIssuer"), "{output}");
}
