//! Backing etcd up, and restoring it.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{ControlPlane, eventually, process::output_of, proxy::plain_http};

impl ControlPlane {
    /// etcd is paused meanwhile, so the copy is what a crash would have left.
    pub async fn back_up_etcd(&self) {
        let etcd = Pid::from_raw(self.etcd_id() as i32).unwrap();
        kill_process(etcd, Signal::STOP).unwrap();
        self.copy_folder("etcd", "backup").await;
        kill_process(etcd, Signal::CONT).unwrap();
    }

    /// No apiserver may be running. A bump has the effect of `etcdutl snapshot restore
    /// --bump-revision --mark-compacted`: the revision passes the old one, and all history is gone.
    pub async fn restore_etcd(&self, bump: bool) {
        let old = self.ask_etcd("range", json!({ "key": "YQ==" })).await;
        self.stop_etcd().await;
        self.copy_folder("backup", "etcd").await;
        self.start_etcd();
        if bump {
            let mut revision = 0;
            while revision <= old {
                revision = self.ask_etcd("put", json!({ "key": "YQ==" })).await;
            }
            self.ask_etcd("compaction", json!({ "revision": revision })).await;
        }
    }

    async fn copy_folder(&self, from: &str, to: &str) {
        let mut copy = Command::new("sh");
        copy.current_dir(self.folder.root()).args([
            "-c",
            r#"rm -rf "$1" && cp -a "$0" "$1""#,
            from,
            to,
        ]);
        output_of(copy).await;
    }

    /// Returns etcd's revision.
    async fn ask_etcd(&self, operation: &str, body: Value) -> u64 {
        let answer = self.call_etcd(operation, body).await;
        answer["header"]["revision"].as_str().unwrap().parse().unwrap()
    }

    pub async fn call_etcd(&self, operation: &str, body: Value) -> Value {
        let body = body.to_string();
        let request = format!(
            "POST /v3/kv/{operation} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        eventually("etcd answers", async || {
            let (_, answer) = plain_http(self.etcd_address(), &request).await?;
            let answer = serde_json::from_slice::<Value>(&answer).ok()?;
            answer["header"]["revision"].is_string().then_some(answer)
        })
        .await
    }
}
