//! The load generator's own requests to a cluster, in plain JSON, because it makes up its resources.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use http::{Method, Request, header};
use kube::Client;
use serde_json::Value;

use crate::upstream::{
    Answer, Credentials, Target, client, credentials::CredentialSource, kubeconfig::Choice,
};

pub struct AdminClient {
    pub credentials: Arc<Credentials>,
    client: Client,
}

impl AdminClient {
    pub async fn connect(choice: &Choice) -> Result<Self> {
        let source = CredentialSource { kubeconfig: choice.clone(), front_proxy: None };
        let credentials = Arc::new(Credentials::load(&source)?);
        let server = Target::new(credentials.server.clone());
        let client = client::of_server(&server, credentials.clone()).await?;
        Ok(Self { credentials, client })
    }

    /// Returns the answer, whatever its status. A PATCH is a merge patch.
    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Answer> {
        let content_type = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, content_type);
        let body = body.map(Value::to_string).unwrap_or_default();
        client::exchange(&self.client, request.body(body.into_bytes())?).await
    }

    pub async fn get(&self, path: &str, accept: &str) -> Result<Answer> {
        client::get(&self.client, path, accept).await
    }

    /// The body of a successful answer.
    pub async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let answer = self.send(method.clone(), path, body).await?;
        ensure!(answer.status.is_success(), "{method} {path}: {}", answer.describe());
        Ok(answer.json())
    }

    pub async fn token(&self, namespace: &str, name: &str, lifetime: Duration) -> Result<String> {
        let issued = client::new_token(&self.client, namespace, name, lifetime).await?;
        Ok(issued.token)
    }
}
